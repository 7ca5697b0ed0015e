// Many clients at once, over connections that keep being cut.

#include <unistd.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include <absl/strings/str_replace.h>
#include <grpcpp/grpcpp.h>

#include "core/memory/memory.h"
#include "tdserve/pipeline.h"
#include "tdserve/v1/service.grpc.pb.h"
#include "tests/support/cutting_proxy.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

constexpr int64_t kWriters = 8;
constexpr int64_t kAppendsEach = 40;
constexpr int64_t kRowsPerAppend = 4;
constexpr int64_t kRows = kWriters * kAppendsEach * kRowsPerAppend;

// Every entry of a row follows from its serial number, so a torn row shows.
TensorDict RowsOf(const std::vector<int64_t>& serials) {
  std::vector<std::vector<int64_t>> ragged;
  std::vector<std::string> strings;
  for (const int64_t serial : serials) {
    ragged.emplace_back(serial % 7, serial);
    strings.push_back(absl::StrCat("row ", serial, std::string(serial % 40, '!')));
  }
  return Dict({{"serial", Longs(serials)},
               {"wide", Longs(serials).unsqueeze(1).expand({-1, 64})},
               {"tokens", Jagged(ragged)},
               {"text", Strings(strings)}},
              {std::ssize(serials)});
}

std::vector<int64_t> WholeRowsOf(const TensorDict& td) {
  const at::Tensor column = td.GetTensor("serial").value();
  std::vector<int64_t> serials = HostValues(column).vec();
  EXPECT_TRUE(Dump(td) == Dump(RowsOf(serials))) << "a row is torn";
  return serials;
}

std::vector<int64_t> SerialsFrom(int64_t first, int64_t count) {
  std::vector<int64_t> serials(count);
  std::iota(serials.begin(), serials.end(), first);
  return serials;
}

// Each append is atomic, so one version holds only whole ones.
void ExpectWholeAppends(const std::vector<int64_t>& serials) {
  ASSERT_EQ(serials.size() % kRowsPerAppend, 0);
  for (int64_t row = 0; row < std::ssize(serials); ++row) {
    ASSERT_EQ(serials[row], serials[row - (row % kRowsPerAppend)] + (row % kRowsPerAppend));
  }
}

// A proxy stands before each of the server's sockets. On another loopback address it can have the
// same port.
class Stress : public DeviceTest {
 protected:
  Stress() {
    grpc::ClientContext context;
    v1::OpenLaneResponse offer;
    v1::TensorDictService::NewStub(
        grpc::CreateChannel(server_.address(), grpc::InsecureChannelCredentials()))
        ->OpenLane(&context, {}, &offer);
    const auto add = [&](Transport transport, const std::string& address,
                         const std::string& target) {
      proxies_.try_emplace(transport, address, target, /*seed=*/1);
    };
    add(Transport::kGrpc, address_, server_.address());
    add(Transport::kDirect, absl::StrCat("127.0.0.2:", offer.direct_port()),
        absl::StrCat("127.0.0.1:", offer.direct_port()));
    std::filesystem::rename(socket_, socket_ + "-behind");
    add(Transport::kShared, "unix:" + socket_, "unix:" + socket_ + "-behind");
  }
  ~Stress() override { std::filesystem::remove(socket_ + "-behind"); }

  // One that is never cut.
  const Client& client() const { return client_; }

  // Runs `body(client, index)` in `count` threads, each with a connection of its own.
  void Spawn(int64_t count, const std::function<void(const Client&, int64_t)>& body) {
    for (int64_t index = 0; index < count; ++index) {
      threads_.emplace_back([this, body, index] {
        body(Client::Connect(address_, {.retry_for = absl::Minutes(1), .transport = transport_})
                 .value(),
             index);
      });
    }
  }
  void Join() {
    threads_.clear();
    EXPECT_GT(proxies_.at(transport_).cuts(), 20);
  }

 private:
  const std::string socket_ = absl::StrCat(testing::TempDir(), "tdserve-stress-", getpid());
  const TestServer server_{GetParam(), {.shared_listen = "unix:" + socket_}};
  const Transport transport_ = server_.client().FindTransport().value();
  const Client client_ =
      Client::Connect(server_.address(), {.transport = Transport::kGrpc}).value();
  const std::string address_ = absl::StrReplaceAll(server_.address(), {{"127.0.0.1", "127.0.0.2"}});
  std::map<Transport, CuttingProxy> proxies_;
  std::vector<std::jthread> threads_;
};
ON_EACH_DEVICE(Stress);

TEST_P(Stress, NoRowIsLostDoubledOrTorn) {
  std::mutex mutex;
  std::vector<int64_t> taken;
  std::map<int64_t, int64_t> serial_by_id;
  std::atomic<int64_t> writing = kWriters;
  Spawn(kWriters, [&](const Client& client, int64_t writer) {
    for (int64_t i = 0; i < kAppendsEach; ++i) {
      const int64_t first = ((writer * kAppendsEach) + i) * kRowsPerAppend;
      const TensorDict rows = RowsOf(SerialsFrom(first, kRowsPerAppend));
      EXPECT_OK(client.Append("queue", rows));
      EXPECT_OK(client.Append("window", rows, {.max_rows = 96}));
      const int64_t id = client.Append("log", rows).value().first_row_id;
      const std::scoped_lock lock(mutex);
      for (int64_t row = 0; row < kRowsPerAppend; ++row) serial_by_id[id + row] = first + row;
    }
    --writing;
  });
  Spawn(2, [&](const Client& client, int64_t) {
    for (int64_t i = 0; i < kRows / 2 / 10; ++i) {
      const std::vector<int64_t> serials = WholeRowsOf(
          client["queue"].Take(10, {.timeout = absl::Minutes(2)}).value().Fetch().value());
      const std::scoped_lock lock(mutex);
      taken.insert(taken.end(), serials.begin(), serials.end());
    }
  });
  Spawn(4, [&](const Client& client, int64_t) {
    EXPECT_OK(client.Wait("window"));
    do {
      ExpectWholeAppends(WholeRowsOf(client["window"].Fetch().value()));
      WholeRowsOf(client["window"].Sample(16).value().rows);
    } while (writing > 0);
  });
  Join();

  std::ranges::sort(taken);
  EXPECT_EQ(taken, SerialsFrom(0, kRows));
  EXPECT_EQ(client()["queue"].Stat()->batch_size, Shape{0});
  EXPECT_EQ(client()["window"].Stat()->first_row_id, kRows - 96);
  const std::vector<int64_t> logged = WholeRowsOf(client()["log"].Fetch().value());
  ASSERT_EQ(logged.size(), kRows);
  for (int64_t id = 0; id < kRows; ++id) ASSERT_EQ(logged[id], serial_by_id.at(id));
}

TEST_P(Stress, NoFetchMixesTwoVersions) {
  const auto all = [](int64_t serial) { return RowsOf(std::vector<int64_t>(48, serial)); };
  for (int i = 0; i < 4; ++i) ASSERT_OK(client().Append("td", all(0), {.max_rows = 48}));
  std::atomic<int64_t> writing = kWriters;
  Spawn(kWriters, [&](const Client& client, int64_t writer) {
    for (int64_t i = 0; i < 90; ++i) {
      const TensorDict rows = all((writer * 90) + i);
      EXPECT_OK(i % 5 == 0 ? client.Put("td", rows).status()
                           : client["td"].SetRows(Slice{}, rows).status());
    }
    --writing;
  });
  Spawn(4, [&](const Client& client, int64_t) {
    do {
      const std::vector<int64_t> serials = WholeRowsOf(client["td"].Fetch().value());
      EXPECT_THAT(serials, testing::Each(serials.at(0)));
    } while (writing > 0);
  });
  Join();
}

TEST_P(Stress, APipelineAppliesEachCallOnceAndInOrder) {
  Spawn(kWriters, [&](const Client& client, int64_t writer) {
    const std::string name = absl::StrCat("log", writer);
    for (int64_t turn = 0; turn < 30; ++turn) {
      Pipeline calls(client);
      for (int64_t serial = 0; serial < 4; ++serial) calls.Append(name, RowsOf({serial}));
      const PendingCall<TensorDict> log = calls.Fetch(client[name]);
      calls.Delete(name);
      ASSERT_OK(calls.Run());
      EXPECT_EQ(WholeRowsOf(*log.result()), SerialsFrom(0, 4));
    }
  });
  Join();
}

TEST_P(Stress, RacingCompareAndSetCountersEndAtTheExactTotal) {
  ASSERT_OK(client().Put("counter", Dict({{"count", Scalar(0)}})));
  Spawn(kWriters, [&](const Client& client, int64_t) {
    const RemoteTensorDict counter = client["counter"];
    for (int increments = 0; increments < 20;) {
      const uint64_t version = counter.Stat().value().version;
      const absl::Status status = counter
                                      .Set("count", counter.GetTensor("count").value().add(1),
                                           {.expected_version = version})
                                      .status();
      if (status.ok()) ++increments;
      ASSERT_TRUE(status.ok() || ReasonOf(status) == Reason::kVersionConflict) << status;
    }
  });
  Join();
  EXPECT_SAME(client()["counter"].GetTensor("count"), Scalar(kWriters * 20));
}

}  // namespace
}  // namespace tdserve
