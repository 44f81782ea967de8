#pragma once

// A survey collects what every rank is doing, for tutti-status. Its request is flooded and its
// answers climb a tree, like those of a status round. But it covers all groups, and no monitor acts
// on it.
//
// A rank answers with several Reports::Bundles, which travel together. Each holds one of the
// entries below in place of a History, so ranks in the same state share a bundle. All rank numbers
// are the job's.

#include "collective/health/job_view.h"
#include "core/wire.h"

namespace tutti::survey {

enum class Kind : uint8_t { members, counters, wait, last_call };

// A group that the rank has open. It has no Reports.
struct Members {
  static constexpr Kind kKind = Kind::members;

  uint64_t group = 0;
  int32_t depth = 0;  // As in Ancestry.
  // One of these is empty. A set takes a bit for each rank of the job, however few it holds.
  RankSet as_set{};
  std::vector<int> as_list{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(group, depth, as_set, as_list);
  }
};

// A Report's `waited_ms` is how long the rank has waited in this group in all, modulo 2^32.
struct Counters {
  static constexpr Kind kKind = Kind::counters;

  uint64_t group = 0;
  uint64_t latest = 0;  // The sequence number of the last collective.
  uint64_t calls = 0;   // With sends and receives.
  uint64_t bytes = 0;
  std::string error{};  // The first line of the group's failure, if it has failed.

  template <class Archive>
  void fields(Archive& archive) {
    archive(group, latest, calls, bytes, error);
  }
};

// A call that has not finished. It has a Report for each rank that is known to be awaited.
struct Wait {
  static constexpr Kind kKind = Kind::wait;

  // The `sequence` of a shrink or a connect, which have no number.
  static constexpr uint64_t kUnnumbered = UINT64_MAX;

  uint64_t group = 0;
  uint64_t sequence = 0;  // 0 for a send or a receive.
  std::string call{};
  bool needs_every_rank = false;
  bool on_device = false;
  bool is_in_other_job = false;  // Of the same process. `group` is then none of this job's.

  bool is_message() const { return sequence == 0; }
  auto operator<=>(const Wait&) const = default;  // NOLINT(modernize-use-nullptr)
  template <class Archive>
  void fields(Archive& archive) {
    archive(group, sequence, call, needs_every_rank, on_device, is_in_other_job);
  }
};

// Every answer has exactly one. A Report's `waited_ms` is the time since the rank made that call.
struct LastCall {
  static constexpr Kind kKind = Kind::last_call;

  uint64_t group = 0;
  std::string call{};  // Empty if the rank has no group open.
  bool omits_groups = false;
  bool is_running = false;  // It has not finished, though the rank may wait for nobody just now.

  auto operator<=>(const LastCall&) const = default;  // NOLINT(modernize-use-nullptr)
  template <class Archive>
  void fields(Archive& archive) {
    archive(group, call, omits_groups, is_running);
  }
};

template <class Entry>
Reports::Bundle bundle(const Entry& entry, std::vector<Report> reports = {}) {
  return {encode(Entry::kKind, entry), std::move(reports)};
}

// One of a rank's groups, as its monitor last saw it.
struct GroupState {
  const Health* health;
  int depth;
  std::span<const Stall> stalls;
  Clock::duration idle;  // Since the rank's last call on it.
  std::optional<Clock::duration>
      in_shrink{};  // How long it has waited for the others to shrink it.
};

// A rank's wait, in a form that means something to the other jobs of its process.
struct LabelledWait {
  Wait wait;
  std::string peer_label;  // As in JobLayout. Empty if the peer is unknown.
  uint32_t waited_ms = 0;
};

// Shorter waits are part of a job's normal work.
inline constexpr milliseconds kLongWait = 500ms;

Wait describe_wait(const Health& health, const Stall& stall);

// `elsewhere` has the waits of the process's other jobs.
std::vector<Reports::Bundle> answer(const JobView& job, std::vector<GroupState> groups,
                                    std::span<const LabelledWait> elsewhere);

}  // namespace tutti::survey
