#include "core/settings.h"

#include "tests/support/ranks.h"
#include "transport/rendezvous/launcher.h"

namespace tutti::test {
namespace {

TEST(Settings, TakeValuesAsPeopleTypeThem) {
  in_child([] {
    for (const auto& [text, time] :
         std::vector<std::pair<std::string, milliseconds>>{{"90", 90s},
                                                           {"90s", 90s},
                                                           {"500ms", 500ms},
                                                           {"10m", 10min},
                                                           {" 1.5 H\r", 90min},
                                                           {"", 10min},
                                                           {"1e30", kMaxTimeout}}) {
      set_variable("TUTTI_TIMEOUT", text);
      EXPECT_EQ(read_settings({}).timeout, time) << text;
    }
    set_variable("TUTTI_ROUTE", "Shared_GPU ");
    set_variable("TUTTI_ALGORITHM", "bcube:3");
    set_variable("TUTTI_REPRODUCIBLE", "True");
    set_variable("TUTTI_INTERFACE", "eth0, eth1");
    set_variable("TUTTI_PORTS", "5000 : 5010");
    set_variable("TUTTI_SECRET", "ours\r\n");
    set_variable("TUTTI_TLS", "ON");
    set_variable("TUTTI_SILENCE", "2 min");
    const Settings settings = read_settings({});
    EXPECT_EQ(std::tuple(settings.ports.first, settings.ports.last, settings.secret, settings.tls,
                         settings.silence),
              std::tuple(5000, 5010, "ours", true, 2min));
    EXPECT_EQ(settings.route, RouteKind::shared_gpu);
    EXPECT_EQ(settings.bcube_base, 3);
    EXPECT_TRUE(settings.reproducible);
    EXPECT_EQ(settings.interfaces, (std::vector<std::string>{"eth0", "eth1"}));

    const Settings own = read_settings({.timeout = 3s, .reproducible = false, .route = "staged"});
    EXPECT_EQ(std::tuple(own.timeout, own.reproducible, own.route),
              std::tuple(3000ms, false, RouteKind::staged));
  });
}

TEST(Settings, ABadValueNamesItselfAndTheValidOnes) {
  for (const auto& row :
       std::vector<std::array<std::string, 3>>{{"TUTTI_TIMEOUT", "soon", "500ms"},
                                               {"TUTTI_TIMEOUT", "-1", "above zero"},
                                               {"TUTTI_TRANSPORT", "udp", "auto, shm, tcp"},
                                               {"TUTTI_ROUTE", "{}\x1b", "\"{}\\x1b\""},
                                               {"TUTTI_ALGORITHM", "bcube:1", "2 to"},
                                               {"TUTTI_REPRODUCIBLE", "2", "true"},
                                               {"TUTTI_LOG", "loud", "info"},
                                               {"TUTTI_PORTS", "6000-5000", "6000 to 65535"},
                                               {"TUTTI_TLS", "1", "needs TUTTI_SECRET"},
                                               {"TUTTI_SILENCE", "0", "above zero"},
                                               {"TUTTI_MAX_BLOCKS", "few", "from 1"},
                                               {"TUTTI_RANK", "0", "TUTTI_SIZE"}}) {
    in_child([&] {
      set_variable(row[0].c_str(), row[1]);
      expect_error(ErrorCode::invalid_argument, {row[0], row[2]},
                   [] { Communicator::from_environment(); });
    });
  }
  expect_error(ErrorCode::invalid_argument, {"Config::max_scratch_bytes"},
               [] { read_settings({.max_scratch_bytes = 100}); });
}

TEST(Settings, TlsRefusesWhatItCannotEncrypt) {
  const auto with_tls = [](Config config) {
    config.secret = "ours";
    config.tls = true;
    return read_settings(config);
  };
  for (const char* transport : {"auto", "shm", "tcp"})
    EXPECT_TRUE(with_tls({.transport = transport}).tls);
  const auto refuses = [&](const Config& config, const char* words) {
    expect_error(ErrorCode::invalid_argument, {"TUTTI_TLS", words}, [&] { with_tls(config); });
  };
  refuses({.transport = "ucx"}, "the ucx transport");
  refuses({.route = "nccl"}, "the nccl route");
  refuses({.make_transport = [] { return std::unique_ptr<Transport>(); }}, "make_transport");
}

TEST(Settings, TheKeepaliveTimeoutHasTwoNames) {
  in_child([] {
    set_variable("TUTTI_KEEPALIVE_TIMEOUT", "2m");
    EXPECT_EQ(read_settings({}).silence, 2min);
    set_variable("TUTTI_SILENCE", "120");
    EXPECT_EQ(read_settings({}).silence, 2min);
    set_variable("TUTTI_SILENCE", "5");
    expect_error(ErrorCode::invalid_argument, {"TUTTI_SILENCE", "TUTTI_KEEPALIVE_TIMEOUT"},
                 [] { read_settings({}); });
  });
}

TEST(Settings, TheBlockLimitOfAConfigOverridesTheVariable) {
  in_child([] {
    set_variable("TUTTI_MAX_BLOCKS", " 8");
    EXPECT_EQ(read_settings({}).max_blocks, 8);
    EXPECT_EQ(read_settings({.max_blocks = 3}).max_blocks, 3);
  });
}

TEST(Settings, AnUnknownNameIsOnlyAWarning) {
  in_child([] {
    set_variable("TUTTI_TIMEOUTS", "5");
    testing::internal::CaptureStderr();
    EXPECT_EQ(Communicator::from_environment().size(), 1);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "warning: \"TUTTI_TIMEOUTS\"",
                        testing::internal::GetCapturedStderr());
  });
}

TEST(Settings, PlacementSaysWhatIsMissing) {
  in_child([] {
    set_variable("TUTTI_SIZE", "4");
    set_variable("TUTTI_RANK", "4");
    expect_error(ErrorCode::invalid_argument, {"TUTTI_RANK", "0 to 3"},
                 launch_info_from_environment);
    set_variable("TUTTI_RANK", "3");
    expect_error(ErrorCode::invalid_argument, {"TUTTI_RENDEZVOUS"}, launch_info_from_environment);
  });
}

}  // namespace
}  // namespace tutti::test
