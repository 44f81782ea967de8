#include "collective/health/survey.h"

namespace tutti::survey {
namespace {

// These keep the answers of a whole job within one frame between monitors.
constexpr int kMaxGroupsOfJob = 1 << 15;
constexpr int kMinGroupsOfRank = 4;
constexpr int kMaxGroupsOfRank = 256;
constexpr size_t kMaxAwaited = 8;  // For each group.
constexpr size_t kMaxErrorLength = 200;

// Without the peer, whose number is the group's and differs between ranks in the same state.
std::string describe_message(const P2pRecord& message) {
  return fmt::format("{} ({} x {}, tag {})", message.sending != 0 ? "send" : "recv",
                     name(message.type), message.count, message.tag);
}

Members members_of(const GroupState& group) {
  const Membership& members = *group.health->members();
  if (members.size() * sizeof(int) < members.set().words().size_bytes())
    return {group.health->group(), group.depth, {}, members.job_ranks()};
  return {group.health->group(), group.depth, members.set()};
}

Reports::Bundle count(int rank, const Health& health) {
  const tutti::Counters counters = health.recorder().counters();
  std::string error = health.failed() ? message_of(health.error()) : "";
  error.resize(std::min({error.size(), error.find('\n'), kMaxErrorLength}));
  return bundle(
      Counters{health.group(), health.recorder().latest(), counters.calls, counters.bytes, error},
      {{rank, Report::kNobody, static_cast<uint32_t>(health.time_waited() / 1ms)}});
}

void add_waits(int rank, const GroupState& group, std::vector<Reports::Bundle>& bundles) {
  if (group.in_shrink) {
    bundles.push_back(bundle(Wait{group.health->group(), Wait::kUnnumbered, "shrink"},
                             {{rank, Report::kAnybody, to_ms(*group.in_shrink)}}));
  }
  std::vector<const Stall*> stalls;
  for (const Stall& stall : group.stalls) {
    if (stall.blocks) stalls.push_back(&stall);
  }
  std::stable_sort(stalls.begin(), stalls.end(),
                   [](const Stall* a, const Stall* b) { return a->age() > b->age(); });
  const Membership& members = *group.health->members();
  size_t room = kMaxAwaited;
  for (size_t i = 0; i < stalls.size() && room > 0; ++i) {
    std::vector<int> awaited{stalls[i]->peer};
    awaited.insert(awaited.end(), stalls[i]->missing.begin(), stalls[i]->missing.end());
    awaited.resize(std::min(awaited.size(), room));
    room -= awaited.size();
    bundles.push_back(bundle(describe_wait(*group.health, *stalls[i])));
    for (const int peer : awaited)
      bundles.back().reports.push_back({rank, members.job_rank(peer), to_ms(stalls[i]->age())});
  }
}

std::string describe_last_call(const GroupState& group) {
  const Recorder& recorder = group.health->recorder();
  const std::vector<P2pRecord> messages = recorder.p2p_records();
  if (!messages.empty() && messages.back().after == static_cast<uint32_t>(recorder.latest()))
    return describe_message(messages.back());
  return describe(recorder.find_call(recorder.latest()).value_or(Call{}));
}

// The rank that has a process to itself, or Report::kAnybody.
int find_only_rank(const JobView& job, const std::string& label) {
  const std::vector<std::string>& labels = job.layout->labels;
  if (std::count(labels.begin(), labels.end(), label) != 1) return Report::kAnybody;
  return static_cast<int>(std::find(labels.begin(), labels.end(), label) - labels.begin());
}

}  // namespace

Wait describe_wait(const Health& health, const Stall& stall) {
  const Recorder& recorder = health.recorder();
  if (const std::optional<Call> call = recorder.find_call(stall.sequence))
    return {health.group(), call->sequence, describe(*call), needs_every_rank(*call),
            call->on_device};
  // Only the replay of a graph can be older than the recorder's memory.
  if (!stall.is_message())
    return {health.group(), stall.sequence, fmt::format("call {}", stall.sequence), false, true};
  // A stall does not say which message it is. That is plain if the recent ones are all alike.
  std::string last;
  bool are_alike = true;
  for (const P2pRecord& message : recorder.p2p_records()) {
    if (message.peer != stall.peer) continue;
    const std::string before = std::exchange(last, describe_message(message));
    are_alike &= before.empty() || before == last;
  }
  if (last.empty()) return {health.group(), 0, "a send or receive"};
  return {health.group(), 0, are_alike ? last : last + " or an earlier message"};
}

std::vector<Reports::Bundle> answer(const JobView& job, std::vector<GroupState> groups,
                                    std::span<const LabelledWait> elsewhere) {
  LastCall last_call;
  Clock::duration idle{};
  const auto recency = [](const GroupState& group) { return std::pair(group.idle, -group.depth); };
  std::sort(groups.begin(), groups.end(),
            [&](const GroupState& a, const GroupState& b) { return recency(a) < recency(b); });
  if (!groups.empty()) {
    last_call = {groups[0].health->group(), describe_last_call(groups[0])};
    idle = groups[0].idle;
  }
  for (const GroupState& group : groups) {
    const Recorder& recorder = group.health->recorder();
    if (const std::optional<Call> call = recorder.find_call(recorder.running())) {
      last_call = {.group = group.health->group(), .call = describe(*call), .is_running = true};
      idle = group.idle;
      break;
    }
  }
  std::stable_partition(groups.begin(), groups.end(), [](const GroupState& group) {
    return !group.stalls.empty() || group.in_shrink;
  });
  const size_t room = std::clamp(kMaxGroupsOfJob / job.size(), kMinGroupsOfRank, kMaxGroupsOfRank);
  last_call.omits_groups = groups.size() > room;

  std::vector bundles{bundle(last_call, {{job.rank, Report::kNobody, to_ms(idle)}})};
  for (const GroupState& group : std::span(groups).first(std::min(groups.size(), room))) {
    bundles.push_back(bundle(members_of(group)));
    bundles.push_back(count(job.rank, *group.health));
    add_waits(job.rank, group, bundles);
  }
  // Where ranks are threads, nothing says which of them takes part in the other job.
  if (find_only_rank(job, job.layout->labels[job.rank]) != job.rank) return bundles;
  for (const LabelledWait& other : elsewhere.first(std::min(elsewhere.size(), kMaxAwaited))) {
    bundles.push_back(
        bundle(other.wait, {{job.rank, find_only_rank(job, other.peer_label), other.waited_ms}}));
  }
  return bundles;
}

}  // namespace tutti::survey
