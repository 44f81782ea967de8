// Registered memory, and preparing GPUs.

#include "api/impl.h"
#include "collective/host_regions.h"

namespace tutti {

std::shared_ptr<Region> Communicator::Impl::add_region(const cuda::StreamInfo& where,
                                                       const Call& call, Region region,
                                                       bool allocate) {
  region.id = static_cast<uint32_t>((call.sequence - 1) % UINT32_MAX + 1);
  if (call.on_device && allocate)
    engine_->allocate(where, call, region);
  else if (call.on_device)
    engine_->register_memory(where, call, region);
  else if (allocate)
    allocate_host({host_comm_, call}, region);
  else
    register_host({host_comm_, call}, region);
  auto owner = std::make_shared<Region>(std::move(region));
  registry_.add(owner);
  return owner;
}

std::shared_ptr<Region> Communicator::Impl::allocate(size_t bytes, Location location) {
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    call.collective = Collective::allocate;
    where = validate_location(location, {}, call);
  };
  return issue({}, describe, [&](const Call& call) {
    return add_region(where, call, {.where = location, .bytes = bytes}, true);
  });
}

std::shared_ptr<Region> Communicator::Impl::register_memory(Buffer buffer) {
  Region region{.data = static_cast<std::byte*>(buffer.data()), .bytes = buffer.bytes()};
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    check_buffer(buffer, "the buffer");
    if (buffer.count() == 0) throw_invalid("the buffer to register is empty");
    call.collective = Collective::register_memory;
    region.where = cuda::locate(buffer.data());
    where = validate_location(region.where, {}, call);
  };
  return issue({}, describe,
               [&](const Call& call) { return add_region(where, call, std::move(region), false); });
}

void Communicator::Impl::prepare(const std::vector<int>& devices) {
  const auto describe = [&](Call& call) {
    if (devices.empty()) throw_invalid("devices is empty");
    call.collective = Collective::prepare;
    engine().validate_devices(devices);
  };
  issue({}, describe, [&](const Call& call) { engine_->prepare(call, devices); });
}

void Communicator::Impl::set_suspended(bool suspended) {
  issue(
      {}, [](Call& call) { call.collective = Collective::prepare; },
      [&](const Call& call) {
        if (engine_) suspended ? engine_->suspend(call) : engine_->resume(call);
      });
}

void detail::suspend(Communicator& comm) { comm.impl().set_suspended(true); }
void detail::resume(Communicator& comm) { comm.impl().set_suspended(false); }

}  // namespace tutti
