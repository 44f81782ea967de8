#include "tests/simulation/simulated_job.h"

namespace tutti::test {
namespace {

// The time that a step of a rank takes, so that the clock always advances.
constexpr auto kStepTime = 10us;
// A rank computes for a random time below this between calls.
constexpr int kMaxComputeMs = 100;
// A stall lists no more missing ranks than this, which keeps large jobs quick to simulate.
constexpr size_t kMaxMissingListed = 4;

std::shared_ptr<const JobLayout> lay_out(const SimulatedJob::Shape& shape) {
  JobLayout layout{std::vector<std::string>(shape.ranks, "simulated"), {}};
  // A host has the number of its lowest rank.
  for (int rank = 0; rank < shape.ranks; ++rank)
    layout.hosts.push_back(rank - rank % shape.ranks_per_host);
  return std::make_shared<JobLayout>(std::move(layout));
}

int index_in(const SimulatedGroup& group, int rank) {
  const std::vector<int>& ranks = group.members->job_ranks();
  return static_cast<int>(std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

std::optional<Error> error_of(Health& health) try {
  health.check();
  return std::nullopt;
} catch (const Error& error) {
  return error;
}

}  // namespace

SimulatedJob::SimulatedJob(const Shape& shape, std::mt19937_64& random, Observer observer)
    : shape(shape),
      random(random),
      observer(std::move(observer)),
      layout(lay_out(shape)),
      network(
          event_queue, random, *layout, shape.silence,
          // The delay lets frames gather, as they do for a real monitor.
          [this](int rank) { ranks_[rank]->wake(event_queue.now() + 2us * this->shape.ranks); }),
      running(shape.ranks) {
  for (int rank = 0; rank < shape.ranks; ++rank)
    ranks_.emplace_back(std::make_unique<SimulatedRank>(*this, rank))->wake({});
}

bool SimulatedJob::run_until(Deadline limit) {
  while (running > 0 && event_queue.now() < limit && event_queue.run_next()) {
  }
  return running == 0;
}

SimulatedGroup& SimulatedJob::group(uint64_t id, const std::function<std::vector<int>()>& job_ranks,
                                    const SimulatedGroup* shrunk_from) {
  if (!groups_.contains(id))
    groups_[id] = {id, std::make_shared<Membership>(job_ranks(), shape.ranks), shrunk_from};
  return groups_[id];
}

SimulatedRank::SimulatedRank(SimulatedJob& job, int rank) : job_(job), rank_(rank) {
  monitor_.emplace(rank, job.layout, job.network.port(rank), Log{LogLevel::off},
                   job.shape.maybe_alive_rule);
}

void SimulatedRank::wake(Deadline time) {
  if (time >= due_ || state_ != State::running) return;
  due_ = time;
  job_.event_queue.at(time, [this, time] {
    if (due_ == time && state_ == State::running) run();
  });
}

void SimulatedRank::run() {
  due_ = kNever;
  const Deadline now = job_.event_queue.now();
  if (const Deadline resumes = job_.network.stopped_until(rank_); resumes > now)
    return wake(resumes);
  const Clock::duration sleep_time = monitor_->step(now);
  for (const Reports& answers : monitor_->take_survey_answers()) {
    for (const Reports::Bundle& bundle : answers.bundles) {
      for (const Report& report : bundle.reports) surveyed_.insert(report.rank);
    }
  }
  wake(now + (advance() ? kStepTime : std::max<Clock::duration>(sleep_time, kStepTime)));
}

void SimulatedRank::begin_survey() {
  if (state_ != State::running) return;
  surveyed_ = {};
  monitor_->begin_survey();
  wake(job_.event_queue.now());
}

void SimulatedRank::kill() {
  if (state_ == State::running) end(State::killed);
}

void SimulatedRank::abort() {
  if (world_) world_.health->fail(Failure{ErrorCode::aborted, "aborted", {rank_}});
}

void SimulatedRank::end(State state) {
  if (state != State::killed) {
    for (Member* member : {&survivors_, &failed_, &mesh_[1], &mesh_[0], &world_}) close(*member);
    monitor_->step(job_.event_queue.now());
    monitor_->leave();
  }
  state_ = state;
  --job_.running;
  job_.network.end_process(rank_);
  monitor_.reset();
  world_ = failed_ = survivors_ = mesh_[0] = mesh_[1] = {};
  chain_.reset();
}

SimulatedRank::Member SimulatedRank::open(SimulatedGroup& group, const Member& parent,
                                          bool by_shrink) {
  const auto health = std::make_shared<Health>(group.id, group.members, job_.shape.timeout, false);
  if (group.members->size() > 1) monitor_->watch(health, parent ? parent.group->id : 0, by_shrink);
  return {&group, health};
}

void SimulatedRank::close(Member& member) {
  if (member && member.group->members->size() > 1) monitor_->unwatch(*member.health);
  member = {};
}

void SimulatedRank::begin_call(Member& member, Collective collective) {
  call_ = {.collective = collective, .count = 8};
  if (collective != Collective::connect && std::exchange(miscalls_next_, false)) ++call_.count;
  member.health->number(call_);
  if (!member.health->failed()) member.group->calls[call_.signature].insert(rank_);
  in_call_ = &member;
  member.health->attach(this);
}

bool SimulatedRank::is_call_done() const {
  const Membership& members = *in_call_->group->members;
  if (in_call_->group->calls[call_.signature] != members.set()) return false;
  return !job_.network.is_partitioned() ||
         std::none_of(members.job_ranks().begin(), members.job_ranks().end(),
                      [&](int other) { return job_.network.is_cut(rank_, other); });
}

std::optional<Stall> SimulatedRank::stall() {
  if (is_call_done()) return std::nullopt;
  const SimulatedGroup& group = *in_call_->group;
  const int size = group.members->size();
  Stall stall{.sequence = call_.sequence, .peer = (index_in(group, rank_) + size - 1) % size};
  const std::vector<int> absent =
      (group.members->set() - in_call_->group->calls[call_.signature]).list();
  // If all ranks have made the call, a partition is holding up the data.
  for (int other = 0; other < size && absent.empty(); ++other) {
    if (job_.network.is_cut(rank_, group.members->job_rank(other)))
      return stall.peer = other, stall;
  }
  if (job_.shape.waits_in_ring) return stall;
  stall.peer = index_in(group, absent.at(0));
  for (const int other :
       std::span(absent).first(std::min<size_t>(absent.size(), kMaxMissingListed)))
    stall.missing.push_back(index_in(group, other));
  return stall;
}

// To be called once the call is done or has failed. Returns the error, if any.
std::optional<Error> SimulatedRank::end_call() {
  const bool is_done = is_call_done();
  Health& health = *std::exchange(in_call_, nullptr)->health;
  health.detach(this);
  return is_done ? std::nullopt : error_of(health);
}

// Each step has a call on the row (axis 0), the column (1) and the world (2). In the first step,
// the row's and the column's calls are the connects that open them.
void SimulatedRank::next_call() {
  const int length = job_.shape.row_length;
  const int axis = length > 0 ? calls_made_ % 3 : 2;
  phase_ = Phase::calling;
  if (axis == 2) return begin_call(world_, Collective::allreduce);
  if (mesh_[axis]) return begin_call(mesh_[axis], Collective::allreduce);
  const auto subgroup_of = [&](int index) { return axis == 0 ? index / length : index % length; };
  const int own = subgroup_of(index_in(*world_.group, rank_));
  SimulatedGroup& subgroup = job_.group(mix(mix(world_.group->id, axis + 1), own), [&] {
    std::vector<int> ranks;
    for (int index = 0; index < world_.group->members->size(); ++index) {
      if (subgroup_of(index) == own) ranks.push_back(world_.group->members->job_rank(index));
    }
    return ranks;
  });
  mesh_[axis] = open(subgroup, world_, false);
  begin_call(mesh_[axis], Collective::connect);
}

// Returns whether anything happened.
bool SimulatedRank::advance() {
  const Deadline now = job_.event_queue.now();
  switch (phase_) {
    case Phase::linking:
      if (monitor_->find_missing_neighbour()) return false;
      world_ =
          open(job_.group(1, [&] { return Membership::whole_job(job_.shape.ranks)->job_ranks(); }),
               {}, false);
      phase_ = Phase::calling;
      calls_made_ = -1;
      begin_call(world_, Collective::connect);
      return true;
    case Phase::computing:
      if (now < computes_until_) return false;
      next_call();
      return true;
    case Phase::agreeing:
      return follow_agreement();
    case Phase::opening_survivors:
      return follow_opening();
    default:
      break;
  }
  if (call_.collective == Collective::connect && world_.health->failed())
    in_call_->health->fail(Failure::of(world_.health->error()).passed_on());
  if (!is_call_done() && !in_call_->health->failed()) return false;
  if (const std::optional<Error> error = end_call()) {
    begin_shrink(*error);
  } else if (++calls_made_ == job_.shape.steps * (job_.shape.row_length > 0 ? 3 : 1)) {
    end(State::finished);
  } else {
    phase_ = Phase::computing;
    computes_until_ =
        now + 1ms * static_cast<int>(job_.random() % kMaxComputeMs) + std::exchange(lateness_, {});
  }
  return true;
}

// This function and those below mirror Communicator::shrink in api/split.cc.
void SimulatedRank::begin_shrink(const Error& error) {
  job_.observer.error(rank_, error);
  if (world_.group->members->size() == 1) return end(State::gave_up);
  for (Member& subgroup : mesh_) {
    if (!job_.shape.keeps_mesh ||
        (subgroup && subgroup.health->recorder().latest() == 1 && subgroup.health->failed()))
      close(subgroup);
  }
  monitor_->pass_on_last_error(*world_.health);
  chain_ = std::make_shared<ShrinkChain>(
      ShrinkChain{{}, std::make_shared<Health>(0, world_.group->members, 0ms, false)});
  agree_on(world_);
}

void SimulatedRank::agree_on(Member& failed) {
  monitor_->begin_shrink(*failed.health, chain_);
  phase_ = Phase::agreeing;
}

bool SimulatedRank::follow_agreement() {
  const Member& current = failed_ ? failed_ : world_;
  const auto& outcome = monitor_->shrink_outcome(*current.health);
  if (const auto* failure = outcome ? std::get_if<Failure>(&*outcome) : nullptr)
    chain_->caller->fail(*failure);
  if (chain_->caller->failed()) {
    job_.observer.gave_up(rank_, chain_->caller->error());
    monitor_->withdraw(*current.health, Failure::of(chain_->caller->error()));
    end(State::gave_up);
    return true;
  }
  if (!outcome) return false;
  job_.observer.agreed(rank_);
  if (state_ != State::running || job_.network.stopped_until(rank_) > job_.event_queue.now())
    return true;
  const auto& ranks = std::get<RankSet>(*outcome);
  survivors_ = open(
      job_.group(
          id_of_survivors(current.group->id, ranks), [&] { return ranks.list(); }, current.group),
      current, true);
  begin_call(survivors_, Collective::connect);
  phase_ = Phase::opening_survivors;
  return true;
}

bool SimulatedRank::follow_opening() {
  if (chain_->caller->failed())
    survivors_.health->fail(Failure::of(chain_->caller->error()).passed_on());
  if (!is_call_done() && !survivors_.health->failed()) return false;
  const std::optional<Error> error = end_call();
  if (error && chain_->caller->failed()) {
    phase_ = Phase::agreeing;
    return true;
  }
  close(failed_);
  if (error) {
    failed_ = std::exchange(survivors_, {});
    agree_on(failed_);
    return true;
  }
  job_.observer.recovered(rank_, *world_.group, *survivors_.group);
  for (Member* old : {&mesh_[0], &mesh_[1], &world_}) close(*old);
  world_ = std::exchange(survivors_, {});
  chain_.reset();
  calls_made_ = 0;
  phase_ = Phase::computing;
  return true;
}

}  // namespace tutti::test
