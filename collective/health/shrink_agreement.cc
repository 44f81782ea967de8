#include "collective/health/shrink_agreement.h"

#include "collective/health/diagnosis.h"
#include "core/wire.h"

namespace tutti {
namespace {

// How long a late rank gets to join. Response timeouts are added, which makes it a second or more.
constexpr auto kLateRankGrace = 750ms;

uint64_t hash_of(const RankSet& ranks) {
  uint64_t hash = 1;
  for (const uint64_t word : ranks.words()) hash = mix(hash + 1, word);
  return hash;
}

}  // namespace

RankSet find_maybe_alive(const ExcludedRanks& excluded) {
  return excluded.is_voted_against ? excluded.all : excluded.all - excluded.job.proven_dead;
}

uint64_t id_of_survivors(uint64_t group, const RankSet& survivors) {
  return mix(~group, hash_of(survivors));
}

void ShrinkAgreement::begin(std::shared_ptr<ShrinkChain> chain, const Failure& cause,
                            Deadline now) {
  chain_ = std::move(chain);
  chain_->groups.push_back(health_.group());
  chain_->is_voted_against |= is_voted_against_;
  suspects_ |= cause.suspects;
  join_deadline_ = now + health_.timeout_or_default({});
  last_activity_ = now;
  if (!outcome_) publisher_.publish({{health_.group(), Topic::joined}, {job_.rank}, encode(cause)});
}

void ShrinkAgreement::withdraw(const Failure& reason) {
  if (!outcome_ || std::holds_alternative<RankSet>(*outcome_)) outcome_ = reason;
  publisher_.publish({{health_.group(), Topic::withdrawn}, {job_.rank}});
}

Failure ShrinkAgreement::exclusion_failure() const {
  const RankNames names{job_, chain_ ? *chain_->caller->members() : *health_.members()};
  return {
      ErrorCode::timeout,
      fmt::format("the others have shrunk the communicator without {}, which was late or cut off",
                  names.of({job_.rank})),
      {job_.rank}};
}

void ShrinkAgreement::handle(const Statement& statement, Deadline now) {
  last_activity_ = now;
  const RankSet ranks = statement.ranks & members();
  if (statement.key.topic == Topic::withdrawn) {
    withdrawn_ |= ranks;
  } else if (statement.key.topic == Topic::joined) {
    if (!cause_) first_join_time_ = now;
    if (!cause_) cause_ = decode<Failure>(statement.payload);
    suspects_ |= cause_->suspects;
    joined_ |= ranks;
  } else {
    Ballot& ballot = ballots_[statement.key.detail];
    ballot.excluded = decode<RankSet>(statement.payload) & members();
    // An excluded rank adds itself to the statement only as an acknowledgement.
    (statement.key.topic == Topic::vote ? ballot.voters : ballot.deciders) |=
        ranks - ballot.excluded;
  }
}

void ShrinkAgreement::handle_exclusion(const Statement& statement) {
  const auto concerns = [&](uint64_t group) {
    return group == statement.key.group || group == statement.key.number;
  };
  if (!concerns(health_.group()) &&
      !(chain_ && std::any_of(chain_->groups.begin(), chain_->groups.end(), concerns)))
    return;
  is_voted_against_ = true;
  if (chain_) chain_->is_voted_against = true;
  // A decision had a majority, so it excludes this rank whatever this rank had decided before.
  if (statement.key.topic != Topic::decision) return;
  withdraw(exclusion_failure());
  if (chain_) chain_->caller->fail(exclusion_failure());
}

RankSet ShrinkAgreement::find_excluded(const RankSet& closed, Deadline now) {
  RankSet excluded = own_vote_.value_or(RankSet()) | (job_.lost & members()) | closed | withdrawn_;
  // Once the agreement has gone quiet, exclude the suspects that have not joined. Past the group's
  // timeout, exclude any rank that has not joined, and then any that has not matched this rank's
  // vote.
  if (chain_ && now >= last_activity_ + kLateRankGrace + job_.response_timeout) {
    excluded |= (suspects_ & members()) - joined_;
    if (now >= join_deadline_) {
      excluded |= members() - joined_;
      if (own_vote_ == excluded) excluded |= members() - ballots_[hash_of(excluded)].voters;
    }
  }
  for (const auto& [hash, ballot] : ballots_) {
    if (!excluded.includes(ballot.voters)) excluded |= ballot.excluded;
  }
  return excluded;
}

bool ShrinkAgreement::has_majority(const RankSet& survivors, Deadline now) {
  const Membership& all = *chain_->caller->members();
  const RankSet maybe_alive =
      rule_({all.set() - survivors, withdrawn_, job_, chain_->is_voted_against});
  if (survivors.size() > maybe_alive.size()) {
    in_minority_since_.reset();
    return true;
  }
  // Wait before withdrawing: a late rank may yet join, or a death be proven.
  if (!in_minority_since_) in_minority_since_ = now;
  if (now - *in_minority_since_ < kLateRankGrace + 2 * job_.response_timeout) return false;
  withdraw(
      {ErrorCode::peer_lost,
       fmt::format("cannot shrink: only {} of the {} ranks that are not known to be dead have "
                   "come, which is no majority\n  {}   late, stopped or cut off, and may go on "
                   "as the job",
                   survivors.size(), survivors.size() + maybe_alive.size(),
                   RankNames{job_, all}.of(maybe_alive)),
       maybe_alive});
  return false;
}

void ShrinkAgreement::publish(Topic topic, const RankSet& excluded) {
  publisher_.publish({{health_.group(), topic, chain_->groups[0], hash_of(excluded)},
                      {job_.rank},
                      encode(excluded)});
  if (topic == Topic::decision) outcome_ = members() - excluded;
}

void ShrinkAgreement::tick(const RankSet& closed, Deadline now) {
  if (outcome_ || (!chain_ && ballots_.empty())) return;
  // Adopt a decision on a set that this rank voted for, unless it has excluded all the deciders.
  for (const auto& [hash, ballot] : ballots_) {
    if (own_vote_ && ballot.voters.contains(job_.rank) && !own_vote_->includes(ballot.deciders))
      return publish(Topic::decision, ballot.excluded);
  }
  const RankSet excluded = find_excluded(closed, now);
  if (excluded.contains(job_.rank)) return withdraw(exclusion_failure());
  const RankSet survivors = members() - excluded;
  if (!chain_ || !has_majority(survivors, now) || !joined_.includes(survivors)) return;
  if (std::exchange(own_vote_, excluded) != excluded) publish(Topic::vote, excluded);
  if (ballots_[hash_of(excluded)].voters.includes(survivors)) publish(Topic::decision, excluded);
}

}  // namespace tutti
