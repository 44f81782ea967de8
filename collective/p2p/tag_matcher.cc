#include "collective/p2p/tag_matcher.h"

namespace tutti {

void TagMatcher::add_receive(Item& receive) {
  from_any_source_ += receive.peer == any_source ? 1 : 0;
  const auto [found, is_first] =
      receives_.try_emplace(key_of(receive.peer, receive.tag), Receives{&receive, &receive});
  if (!is_first) std::exchange(found->second.newest, &receive)->next_to_match = &receive;
}

TagMatcher::Item* TagMatcher::take_receive(int source, int tag) {
  auto found = receives_.find(key_of(source, tag));
  const auto any = from_any_source_ > 0 ? receives_.find(key_of(any_source, tag)) : receives_.end();
  if (any != receives_.end() &&
      (found == receives_.end() || any->second.oldest->id < found->second.oldest->id)) {
    found = any;
    --from_any_source_;
  }
  if (found == receives_.end()) return nullptr;
  Item* receive = std::exchange(found->second.oldest, found->second.oldest->next_to_match);
  if (found->second.oldest == nullptr) receives_.erase(found);
  return receive;
}

void TagMatcher::add_message(UnexpectedMessage message) {
  const uint64_t key = key_of(message.source, message.header.tag);
  auto found = unexpected_.find(key);
  if (found == unexpected_.end()) {
    Sources& sources = turns_[message.header.tag];
    Messages first{std::pmr::list<UnexpectedMessage>(unexpected_.get_allocator()),
                   sources.insert(sources.end(), message.source)};
    found = unexpected_.emplace(key, std::move(first)).first;
  }
  found->second.queue.push_back(std::move(message));
}

bool TagMatcher::has_message(int source, int tag) const {
  return source == any_source ? turns_.contains(tag) : unexpected_.contains(key_of(source, tag));
}

std::optional<UnexpectedMessage> TagMatcher::take_message(int source, int tag) {
  const auto turns = turns_.empty() ? turns_.end() : turns_.find(tag);
  if (turns == turns_.end()) return std::nullopt;
  Sources& sources = turns->second;
  const auto found = unexpected_.find(key_of(source == any_source ? sources.front() : source, tag));
  if (found == unexpected_.end()) return std::nullopt;
  Messages& messages = found->second;
  std::optional message(std::move(messages.queue.front()));
  messages.queue.pop_front();
  sources.splice(sources.end(), sources, messages.turn);
  if (!messages.queue.empty()) return message;
  sources.pop_back();
  if (sources.empty()) turns_.erase(turns);
  unexpected_.erase(found);
  return message;
}

void TagMatcher::clear() {
  receives_.clear();
  from_any_source_ = 0;
  unexpected_.clear();
  turns_.clear();
}

}  // namespace tutti
