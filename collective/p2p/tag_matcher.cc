#include "collective/p2p/tag_matcher.h"

namespace tutti {

void TagMatcher::add_receive(Item& receive) {
  from_any_source_ += receive.peer == any_source ? 1 : 0;
  const auto [found, is_first] =
      posted_.try_emplace(key_of(receive.peer, receive.tag), Receives{&receive, &receive});
  if (!is_first) std::exchange(found->second.newest, &receive)->next_to_match = &receive;
}

TagMatcher::Item* TagMatcher::take_receive(int source, int tag) {
  auto found = posted_.find(key_of(source, tag));
  const auto any = from_any_source_ > 0 ? posted_.find(key_of(any_source, tag)) : posted_.end();
  if (any != posted_.end() &&
      (found == posted_.end() || any->second.oldest->id < found->second.oldest->id)) {
    found = any;
    --from_any_source_;
  }
  if (found == posted_.end()) return nullptr;
  Item* receive = std::exchange(found->second.oldest, found->second.oldest->next_to_match);
  if (found->second.oldest == nullptr) posted_.erase(found);
  return receive;
}

std::vector<TagMatcher::Item*> TagMatcher::take_deferred_receives() {
  std::vector<Item*> deferred;
  std::vector<Item*> kept;
  for (const auto& [key, receives] : posted_) {
    for (Item* at = receives.oldest; at != nullptr; at = std::exchange(at->next_to_match, nullptr))
      (at->request->is_deferred ? deferred : kept).push_back(at);
  }
  posted_.clear();
  from_any_source_ = 0;
  for (Item* receive : kept) add_receive(*receive);
  return deferred;
}

void TagMatcher::add_message(UnexpectedMessage message) {
  const uint64_t key = key_of(message.source, message.header.tag);
  auto found = unexpected_.find(key);
  if (found == unexpected_.end()) {
    Sources& sources = sources_by_tag_[message.header.tag];
    Messages first{std::pmr::list<UnexpectedMessage>(unexpected_.get_allocator()),
                   sources.insert(sources.end(), message.source)};
    found = unexpected_.emplace(key, std::move(first)).first;
  }
  found->second.queue.push_back(std::move(message));
}

bool TagMatcher::has_message(int source, int tag) const {
  return source == any_source ? sources_by_tag_.contains(tag)
                              : unexpected_.contains(key_of(source, tag));
}

std::optional<UnexpectedMessage> TagMatcher::take_message(int source, int tag) {
  const auto tag_entry =
      sources_by_tag_.empty() ? sources_by_tag_.end() : sources_by_tag_.find(tag);
  if (tag_entry == sources_by_tag_.end()) return std::nullopt;
  Sources& sources = tag_entry->second;
  const auto found = unexpected_.find(key_of(source == any_source ? sources.front() : source, tag));
  if (found == unexpected_.end()) return std::nullopt;
  Messages& messages = found->second;
  std::optional message(std::move(messages.queue.front()));
  messages.queue.pop_front();
  // The source goes to the back of the round-robin, or leaves it if it has no more messages.
  sources.splice(sources.end(), sources, messages.position);
  if (!messages.queue.empty()) return message;
  sources.pop_back();
  if (sources.empty()) sources_by_tag_.erase(tag_entry);
  unexpected_.erase(found);
  return message;
}

void TagMatcher::clear() {
  posted_.clear();
  from_any_source_ = 0;
  unexpected_.clear();
  sources_by_tag_.clear();
}

}  // namespace tutti
