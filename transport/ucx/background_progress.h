#pragma once

// One thread for all UCX transports of the process. UCX only works while somebody calls it, and a
// peer may need a reply to connect or to close after this rank's own call has returned.

namespace tutti {

class BackgroundProgress {
 public:
  // Both are called from another thread, and must not wait for a lock.
  class Client {
   public:
    // Returns whether anything happened.
    virtual bool progress_if_idle() = 0;
    // The process exits with the transport open, and its last messages may not have left yet.
    virtual void flush_at_exit() = 0;

   protected:
    ~Client() = default;
  };

  // The thread runs while any of these objects lives.
  explicit BackgroundProgress(Client& client);
  ~BackgroundProgress();
  BackgroundProgress(const BackgroundProgress&) = delete;
  BackgroundProgress& operator=(const BackgroundProgress&) = delete;

 private:
  Client& client_;
};

}  // namespace tutti
