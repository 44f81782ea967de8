// Sends and receives, alone or in batches that progress together.

#include "backend.h"

namespace tutti::pytorch {
namespace {

Request::Description describe_message(const at::Tensor& tensor, bool sending) {
  if (sending) return {c10d::OpType::SEND, "tutti:send", tensor.device(), {tensor}, {tensor}};
  return {c10d::OpType::RECV, "tutti:recv", tensor.device(), {tensor}, {tensor}};
}

}  // namespace

Backend::WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return post(tensors, true, peer, tag);
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return post(tensors, false, peer, tag);
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post(tensors, false, any_source, tag);
}

void Backend::startCoalescing() {
  Batch left_by_an_error;  // Releasing its tensors may take the GIL, so it outlasts the lock.
  const std::lock_guard lock(mutex_);
  std::swap(batches_[std::this_thread::get_id()], left_by_an_error);
}

Backend::WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  const auto node = batches_.extract(std::this_thread::get_id());
  lock.unlock();
  TORCH_CHECK(node, "tutti: this thread has started no batch");
  const auto& [messages, started] = node.mapped();
  if (!messages.empty()) return exchange_on_device(messages, messages[0].tensor.device(), started);
  for (const Request::Ptr& request : started) {
    if (!request->device().is_cpu()) return exchange_on_device({}, request->device(), started);
  }
  // PyTorch aborts groups inside a batch, even one that has never connected.
  if (!find_handle()) return nullptr;
  const Request::Ptr all =
      make_request({c10d::OpType::COALESCED, "tutti:coalesced", c10::kCPU, {}, {}});
  all->start_joining(started);
  return all;
}

Backend::WorkPtr Backend::post(const Tensors& tensors, bool sending, int peer, int tag) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "tutti: a message is one tensor, not ", tensors.size());
  Message message{tensors[0], sending, peer, tag};
  // Host messages always progress together, so they need not wait for the end of a batch.
  if (message.tensor.is_cpu()) return post_on_host(message);
  std::unique_lock lock(mutex_);
  if (const auto batch = batches_.find(std::this_thread::get_id()); batch != batches_.end()) {
    batch->second.device_messages.push_back(std::move(message));
    return nullptr;
  }
  lock.unlock();
  return exchange_on_device({message}, message.tensor.device(), {});
}

Backend::WorkPtr Backend::post_on_host(const Message& message) try {
  const Request::Ptr request = make_request(describe_message(message.tensor, message.sending));
  request->options().tag = message.tag;
  request->options().subtype = subtype_of(message.tensor);
  Operands& operands = request->operands();
  const Buffer buffer =
      message.sending ? operands.read(message.tensor) : operands.write(message.tensor);
  request->add([buffer, sending = message.sending, peer = message.peer](
                   Communicator& comm, const tutti::Options& options) {
    return sending ? comm.send(buffer, peer, options) : comm.recv(buffer, peer, options);
  });
  request->start_message(message.sending, message.peer);
  on_started(request);
  return request;
} catch (const Error& error) {
  handle()->report(error);
}

// The result also stands for the `earlier` calls of the batch.
Backend::WorkPtr Backend::exchange_on_device(const std::vector<Message>& messages,
                                             c10::Device device,
                                             const std::vector<Request::Ptr>& earlier) try {
  Request::Description description{c10d::OpType::COALESCED, "tutti:coalesced", device, {}, {}};
  DeviceRoute route{Order::device_messages, messages.empty() ? kCollectives : kBatches, {}};
  for (const Message& message : messages) {
    description.outputs.push_back(message.tensor);
    route.peers.push_back(message.peer);
  }
  if (messages.size() == 1) {
    description = describe_message(messages[0].tensor, messages[0].sending);
    route.stream = messages[0].peer;
  }
  const Request::Ptr request = make_request(std::move(description));
  launch_on_device(request, true, route, [&](Request& r) {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    std::set<const void*> taken;
    for (const auto& [tensor, sending, peer, tag] : messages) {
      if (sending)
        sends.push_back({r.operands().read(tensor), peer, tag});
      else if (tensor.layout() != at::kStrided || taken.insert(tensor.data_ptr()).second)
        receives.push_back({r.operands().write(tensor), peer, tag});
      else  // PyTorch's pipelines receive twice into one tensor. The later message wins.
        receives.push_back({r.operands().write(Tensors{tensor}, tensor), peer, tag});
    }
    if (messages.size() == 1) r.set_source(messages[0].peer);
    for (const Request::Ptr& other : earlier)
      other->device().is_cpu() ? void(other->wait(kNoTimeout)) : other->synchronize();
    if (messages.empty()) return;
    r.add([sends, receives](Communicator& comm, const tutti::Options& options) {
      return comm.exchange(sends, receives, options);
    });
  });
  on_started(request);
  return request;
} catch (const Error& error) {
  handle()->report(error);
}

}  // namespace tutti::pytorch
