#pragma once

#include <map>
#include <optional>

#include "collective/health/job_view.h"
#include "collective/health/monitor_network.h"
#include "collective/health/statement_table.h"

namespace tutti {

// One monitor's links, over which statements flood the job and reports climb to their root.
//
// A rank dials those 1, 2, 4, ... places after it, and so has about 2 log N neighbours. It also
// keeps a link to the next rank that is left, so that no number of deaths cuts off the living. A
// link that closes is dialled again, and only a refusal counts as a death.
//
// A frame carries all that its link has not carried yet. So whoever hears a statement has heard all
// that its maker knew.
class Overlay {
 public:
  Overlay(const JobView& job, MonitorNetwork& network, StatementTable& table, Publisher& publisher);

  // Takes in what has arrived, and dials whom it must.
  void receive(Deadline now);
  // Sends the table's changes and the waiting reports. Unless it is `urgent`, a large job first
  // lets them gather.
  void send(Deadline now, bool urgent);
  // When it next has work that no event will bring.
  std::optional<Deadline> next_due() const;

  // Sends `reports` on to the neighbour from which this rank heard of their round. Those links form
  // a tree, with no rank in it that was stopped at the time.
  void forward_reports(Reports reports);
  // Those that have reached their root here.
  bool has_reports() const { return !root_reports_.empty(); }
  std::vector<Reports> take_reports() { return std::exchange(root_reports_, {}); }

  // Dials a few of `ranks`, in case all their own neighbours are stopped.
  void add_extra_links(const RankSet& ranks);
  // A first neighbour that has not been heard yet.
  std::optional<int> find_missing_neighbour() const;

 private:
  using LinkId = MonitorNetwork::LinkId;
  using Event = MonitorNetwork::Event;

  struct Peer {
    std::optional<LinkId> out;  // The link that this rank writes to.
    bool is_dialling = false;
    bool awaits_dial = false;  // It is alive, whatever was thought of it, and waits to be dialled.
    bool is_wanted = false;
    bool has_sent_frame = false;
    bool closed_cleanly = false;  // Its link has ended in order, and it had held nothing back.
    Deadline next_dial{};

    uint64_t sent_version = 0;
    size_t unacknowledged = 0;
    bool owes_acknowledgement = false;
    bool owes_frame = false;
  };
  struct Link {
    int rank;
    bool is_writable;
    bool is_up_to_date = false;
  };

  void want(int rank) { peers_[rank].is_wanted = true; }
  void handle(const Event& event, Deadline now);
  void add_link(const Event& event);
  void set_out_link(Peer& peer, LinkId link);
  void drop_link(LinkId link, bool in_order);
  void read_frame(Link& link, std::string_view frame, Deadline now);
  void reconnect(Deadline now);
  void send_frame(int rank, Peer& peer, std::map<uint64_t, std::string>& changes_since);
  std::optional<int> parent_for(const Reports& reports) const;

  const JobView& job_;
  MonitorNetwork& network_;
  StatementTable& table_;
  Publisher& publisher_;
  std::map<int, Peer> peers_;
  std::map<LinkId, Link> links_;
  int successor_;
  int extra_links_ = 0;

  std::map<Statement::Key, Reports> outgoing_reports_;
  std::vector<Reports> root_reports_;
  Deadline next_send_{};
  std::optional<Deadline> next_dial_;
  bool is_batching_ = false;
  std::vector<Event> events_;
  Statement incoming_;  // Kept for its capacity: most of what arrives is known already.
};

}  // namespace tutti
