#pragma once

// The overlay network between monitors. It floods statements to all ranks, routes a status round's
// reports to its root, and detects deaths.
//
// Topology: a rank dials the ranks 1, 2, 4, ... places after it, and is dialled by those as far
// before it, which gives about 2 log N neighbours and paths of at most log N hops. It also keeps a
// link to the next rank that is not lost, so that no number of deaths disconnects the survivors.
//
// Deaths: a closed link may be a mere network fault, so it is dialled again. Only a refused dial
// counts as a death. The death is proven if the rank's link closed in order with nothing held back,
// since this rank then has every statement that the dead rank made.
//
// Ordering: a frame carries every change of the table that its link has not carried yet. So a rank
// that receives a statement also has all that the statement's author knew when making it.

#include <map>
#include <optional>

#include "collective/health/job_view.h"
#include "collective/health/monitor_network.h"
#include "collective/health/statement_table.h"

namespace tutti {

// One monitor's end of the overlay.
class Overlay {
 public:
  Overlay(const JobView& job, MonitorNetwork& network, StatementTable& table, Publisher& publisher);

  // Handles the network's events, and merges the statements that have arrived into the table.
  void receive(Deadline now);
  // Dials missing links, and sends the table's changes and the pending reports. Unless `urgent`, a
  // large job batches them first.
  void send(Deadline now, bool urgent);
  // When a batch or a dial is next due. No network event will signal that.
  std::optional<Deadline> next_due() const;

  // Passes `reports` to the neighbour from which this rank received their round's request. Those
  // links form a tree of ranks that were running when the request spread.
  void forward_reports(Reports reports);
  // Reports for rounds of which this rank is the root.
  bool has_reports() const { return !root_reports_.empty(); }
  std::vector<Reports> take_reports() { return std::exchange(root_reports_, {}); }

  // Dials a few of `ranks` directly, in case all their own neighbours are stopped.
  void add_extra_links(const RankSet& ranks);
  // A neighbour of the initial topology with which frames cannot yet pass both ways.
  std::optional<int> find_missing_neighbour() const;

 private:
  using LinkId = MonitorNetwork::LinkId;
  using Event = MonitorNetwork::Event;

  struct Peer {
    std::optional<LinkId> out;  // The link that this rank writes to.
    bool is_dialling = false;
    bool awaits_dial = false;  // It has dialled in, so dial back even if thought unreachable.
    bool is_wanted = false;    // Keep a link to it.
    bool has_sent_frame = false;
    bool closed_cleanly = false;  // Its link ended in order, with nothing held back.
    Deadline next_dial{};

    uint64_t sent_version = 0;  // Of the table, as last sent on `out`.
    size_t unacknowledged = 0;  // Bytes; see kMaxUnacknowledged.
    bool owes_acknowledgement = false;
    bool owes_frame = false;  // Send one even if the table has not changed.
  };
  struct Link {
    int rank;
    bool is_writable;
    bool is_up_to_date =
        false;  // Flow control was not holding the sender back after its last frame.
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
  int successor_;  // The next rank that is not lost.
  int extra_links_ = 0;

  std::map<Statement::Key, Reports> outgoing_reports_;  // By round.
  std::vector<Reports> root_reports_;
  Deadline next_send_{};
  std::optional<Deadline> next_dial_;
  bool is_batching_ = false;
  std::vector<Event> events_;
  Statement incoming_;  // Reused to avoid allocations: most arrivals are duplicates.
};

}  // namespace tutti
