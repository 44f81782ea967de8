#include "cuda/p2p/connection.h"

#include <climits>

#include "core/thresholds.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {
namespace {
constexpr int kHandshakeTag = -1;
constexpr int kCargoTag = INT_MIN;
constexpr uint64_t kInboxPurpose = 3;
constexpr uint64_t kPipesPurpose = 4;
}  // namespace

template <class T>
T Channel::swap(T own) {
  T theirs{};
  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer.
  const std::array parcels{Parcel{true, reinterpret_cast<std::byte*>(&own), sizeof(T), DataType::u8,
                                  peer_, kHandshakeTag},
                           Parcel{false, reinterpret_cast<std::byte*>(&theirs), sizeof(T),
                                  DataType::u8, peer_, kHandshakeTag}};
  // NOLINTEND(bugprone-sizeof-expression)
  post_.deliver(parcels, timeout_, false);
  return theirs;
}

Channel::Channel(Group& group, Post& post, int peer, int device, bool may_use_device_memory,
                 milliseconds timeout)
    : group_(group), post_(post), peer_(peer), device_(device), timeout_(timeout) {
  if (group.shares_process(peer) && swap(device) == device) sibling_ = *swap(&counts_);
  const Site own = site_of(group, device);
  const Site theirs = swap(own);
  if (map_inboxes(may_use_device_memory && group.shares_host(peer)) &&
      ((own.gpu == theirs.gpu && !tuning.lose_peer_writes) || writes_arrive())) {
    if (sends_by_kernel(own, theirs, group.hosts().around(peer).size(), group.settings())) {
      open_lanes();
      return;  // A kernel's waits speak through the Lane.
    }
    const bool lower = group.rank() < peer;
    out_ = {&(**pipes_)[lower ? 0 : 1], {outbox_->data(), outbox_->data() + Pipe::kSlotBytes}};
    in_ = {&(**pipes_)[lower ? 1 : 0], {inbox_->data(), inbox_->data() + Pipe::kSlotBytes}};
  } else {
    inbox_.reset();
    outbox_.reset();
    Pipes& pipes = *pipes_.emplace();
    auto& cargo = *relayed_.emplace();
    out_ = {pipes.data(), {cargo[0].data, cargo[1].data}};
    in_ = {&pipes[1], {cargo[2].data, cargo[3].data}};
    agree(true);  // Pinning can wait for the GPU, which must not yet be waiting for us.
  }
  attachment_.emplace(*group.health(), static_cast<Probe&>(*this));
}

Channel::~Channel() {
  for (const auto& work : {sending_, receiving_}) {
    try {
      if (work) work->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the group has it.
    }
  }
}

bool Channel::agree(bool own) { return swap(own) && own; }

void Channel::queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash,
                          cudaStream_t stream) {
  sending ? out_.queue_send(data, bytes, hash, stream)
          : in_.queue_receive(data, bytes, hash, stream);
  count_chunks(sending, 1);
}

bool Channel::map_inboxes(bool willing) {
  const auto works = [&](auto step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      group_.log()(LogLevel::info, "device messages to rank {} go through the host: {}", peer_,
                   message_of(error));
      return false;
    }
  };
  Descriptor inbox;
  if (!agree(willing) ||
      !agree(works([&] { inbox = inbox_.emplace(device_, 2 * Pipe::kSlotBytes).share(); })))
    return false;

  const Call call{.timeout = timeout_};
  group_.give_descriptor(call, peer_, kInboxPurpose, inbox);
  const bool lower = group_.rank() < peer_;
  const Descriptor pipes =
      lower ? create_segment(sizeof(Pipes)) : group_.take_descriptor(call, peer_, kPipesPurpose);
  if (lower) group_.give_descriptor(call, peer_, kPipesPurpose, pipes);
  const Descriptor outbox = group_.take_descriptor(call, peer_, kInboxPurpose);
  return agree(works([&] {
    pipes_.emplace(Mapping(pipes));
    outbox_.emplace(device_, inbox_->size(), outbox);
  }));
}

// Between GPUs, a mapping can succeed and still lose what is written to it.
bool Channel::writes_arrive() {
  const Stream stream(device_);
  const auto copy = [&](void* to, const void* from) {
    TUTTI_CHECK(cudaMemcpyAsync(to, from, sizeof(uint64_t), cudaMemcpyDefault, stream.get()));
    stream.synchronize();
  };
  const uint64_t word = mix(Clock::now().time_since_epoch().count(), peer_);
  if (!tuning.lose_peer_writes) copy(outbox_->data(), &word);
  const uint64_t expected = swap(word);
  uint64_t found = 0;
  copy(&found, inbox_->data());
  if (found != expected)
    group_.log()(LogLevel::warn,
                 "writes from rank {} are lost, so its device messages go through the host", peer_);
  return agree(found == expected);
}

void Channel::open_lanes() {
  load_exchange_kernels();
  const Stream stream(device_);
  TUTTI_CHECK(cudaMemsetAsync(inbox_->data(), 0, sizeof(Inbox), stream.get()));
  stream.synchronize();
  // The blocks of all ranks that may share this GPU must fit on it at once.
  int sharers = 0;
  for (int rank = 0; rank < group_.size(); ++rank) sharers += group_.shares_process(rank) ? 1 : 0;
  const unsigned fitting = most_blocks(device_, group_.settings(), 1.0 / sharers);
  const unsigned lanes = std::min({fitting, swap(fitting), Inbox::kMostLanes});
  const size_t slot_bytes = (2 * Pipe::kSlotBytes - sizeof(Inbox)) / lanes / 2 / 512 * 512;
  leg_ = {.own = reinterpret_cast<Inbox*>(inbox_->data()),
          .theirs = reinterpret_cast<Inbox*>(outbox_->data()),
          .slot_bytes = static_cast<uint32_t>(slot_bytes),
          .first = 0,
          .end = 0,
          .lanes = static_cast<uint8_t>(lanes),
          .peer = static_cast<uint8_t>(group_.hosts().seat_of(peer_)),
          .sending = false,
          .trails = -1};
}

bool Channel::relay() {
  const uint64_t before = sent_ + received_;
  const auto start = [&](bool sending, Cargo& cargo, size_t bytes) {
    const Parcel parcel{sending,
                        reinterpret_cast<std::byte*>(&cargo),
                        offsetof(Cargo, data) + bytes,
                        DataType::u8,
                        peer_,
                        kCargoTag,
                        !sending};
    return post_.deliver({&parcel, 1}, timeout_, true);
  };
  if (!sending_ && has_cargo()) {
    Cargo& cargo = (**relayed_)[(sent_ + 1) % 2];
    cargo.label = out_.pipe->labels[(sent_ + 1) % 2];
    sending_ = start(true, cargo, cargo.label.bytes);
  }
  if (sending_ && sending_->test()) {
    sending_.reset();
    write(out_.pipe->drained, ++sent_);
  }

  Cargo& cargo = (**relayed_)[2 + (received_ + 1) % 2];
  if (!receiving_ && Pipe::chunk_of(read(in_.pipe->wants)) > received_)
    receiving_ = start(false, cargo, Pipe::kSlotBytes);
  if (receiving_ && receiving_->test()) {
    receiving_.reset();
    Pipe::Label& label = in_.pipe->labels[++received_ % 2];
    for (const int i : {0, 1}) write(label.marks[i], cargo.label.marks[i]);
  }
  return sent_ + received_ > before;
}

std::optional<Stall> Channel::stall() {
  const uint64_t wanted = read(in_.pipe->wants);
  const uint64_t chunk = Pipe::chunk_of(wanted);
  const uint64_t mark = read(in_.pipe->labels[chunk % 2].marks[0]);
  const uint64_t next = read(out_.pipe->wants_room);
  // A relayed chunk is a host message, which has a wait of its own.
  Stall stall{.peer = peer_,
              .timeout = timeout_,
              .in_flight = is_relayed() ? InFlight::until_end : InFlight::none};
  if (read(in_.pipe->drained) < chunk && mark != wanted && Pipe::chunk_of(mark) <= chunk) {
    stall.progress = wanted;
    stall.disputed = Pipe::chunk_of(mark) == chunk;
    return stall;
  }
  stall.progress = next;
  return read(out_.pipe->drained) + 2 < next ? std::optional(stall) : std::nullopt;
}

void Channel::release() {
  write(out_.pipe->sender_gave_up, 1);
  write(out_.pipe->drained, kReleased);
  for (Pipe::Label& label : in_.pipe->labels) {
    for (uint64_t& mark : label.marks) write(mark, kReleased);
  }
}

std::optional<Error> Channel::doubt() {
  if (read(in_.pipe->sender_gave_up) == 0) return std::nullopt;
  return Error(ErrorCode::peer_lost, fmt::format("rank {} gave up", peer_), {peer_});
}

}  // namespace tutti::cuda
