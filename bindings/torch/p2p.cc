// Sends and receives, alone or in batches that progress together.

#include "backend.h"

namespace tutti::pytorch {

Backend::WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return post({tensors.at(0), true, peer, tag});
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return post({tensors.at(0), false, peer, tag});
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post({tensors.at(0), false, any_source, tag});
}

void Backend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  batches_[std::this_thread::get_id()] = {};
}

Backend::WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  const auto node = batches_.extract(std::this_thread::get_id());
  lock.unlock();
  TORCH_CHECK(node, "tutti: this thread has started no batch");
  const auto& [messages, collectives] = node.mapped();
  const c10::Device device = !messages.empty()      ? messages[0].tensor.device()
                             : !collectives.empty() ? collectives[0]->device()
                                                    : c10::Device(c10::kCPU);
  return exchange(messages, device, collectives);
}

Backend::WorkPtr Backend::post(const Message& message) {
  std::unique_lock lock(mutex_);
  if (const auto batch = batches_.find(std::this_thread::get_id()); batch != batches_.end()) {
    batch->second.messages.push_back(message);
    return nullptr;
  }
  lock.unlock();
  return exchange({message}, message.tensor.device(), {});
}

Backend::WorkPtr Backend::exchange(const std::vector<Message>& messages, c10::Device device,
                                   const std::vector<c10::intrusive_ptr<Request>>& collectives) {
  using c10d::OpType;
  const bool alone = messages.size() == 1;
  const auto [type, title] = !alone                ? std::pair(OpType::COALESCED, "tutti:coalesced")
                             : messages[0].sending ? std::pair(OpType::SEND, "tutti:send")
                                                   : std::pair(OpType::RECV, "tutti:recv");
  Tensors tensors;
  std::vector<int> peers;
  for (const Message& message : messages) {
    tensors.push_back(message.tensor);
    peers.push_back(message.peer);
  }
  return launch({type, title, device, tensors}, [&](Context& c) {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    std::set<const void*> taken;
    for (const auto& [tensor, sending, peer, tag] : messages) {
      if (sending)
        sends.push_back({c.operands.read(tensor), peer, tag});
      else if (tensor.layout() != at::kStrided || taken.insert(tensor.data_ptr()).second)
        receives.push_back({c.operands.write(tensor), peer, tag});
      else  // PyTorch's pipelines receive twice into one tensor. The later message wins.
        receives.push_back({c.operands.write(Tensors{tensor}, tensor), peer, tag});
    }
    if (alone) c.request.set_source(messages[0].peer);
    if (!messages.empty())
      with_first_connect(c, peers,
                         [&] { c.request.add(c.comm.exchange(sends, receives, c.options)); });
    for (const auto& request : collectives) c.request.include(request);
  });
}

}  // namespace tutti::pytorch
