// The public handle of a queued call.

#include "collective/completion.h"
#include "collective/reentry.h"
#include "core/error.h"

namespace tutti {

void Work::wait() const {
  if (!completion_) return;
  completion_->health_->enter();
  if (Reentry::is_inside(*completion_->health_) && !completion_->reached(completion_id_))
    throw_invalid("a reduce function cannot wait for the communicator that it reduces for");
  completion_->await(completion_id_);
  completion_->check();
}

bool Work::test() const {
  if (!completion_) return true;
  completion_->health_->enter();
  if (!completion_->reached(completion_id_)) return false;
  completion_->check();
  return true;
}

void Work::block_stream(StreamView stream) const {
  if (!stream.is_set()) throw_invalid("block_stream needs a stream");
  if (!completion_) return;
  completion_->health_->enter();
  completion_->block_stream(completion_id_, stream);
}

void Work::give_way(StreamView stream) const { block_stream(stream); }

void Work::block_thread() const {
  if (!completion_) return;
  completion_->health_->enter();
  completion_->block_thread(completion_id_);
}

int Work::source() const {
  wait();
  return completion_ ? completion_->source(completion_id_) : any_source;
}

void Work::set_timeout(milliseconds timeout) const {
  if (timeout <= 0ms) throw_invalid("set_timeout needs a positive time, not {}", describe(timeout));
  if (!completion_) return;
  completion_->health_->enter();
  completion_->set_timeout(std::min(timeout, kMaxTimeout));
}

void Work::then(std::function<void(const Error*)> callback) const {
  if (!callback) throw_invalid("the callback is empty");
  if (CallbackThread::try_call(*this, callback)) return;
  try {
    completion_->callback_thread_->add(*this, std::move(callback));
  } catch (...) {
    completion_->health_->fail(current_error());
    wait();  // Throws, once the call has let go of its buffers.
  }
}

}  // namespace tutti
