// Small calls: alone, beside others, and from many clients.

#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <thread>

#include <absl/time/clock.h>
#include <grpcpp/grpcpp.h>

#include "proto/lane/socket.h"
#include "tdserve/pipeline.h"
#include "tdserve/v1/service.grpc.pb.h"
#include "tests/benchmarks/harness.h"

namespace tdserve::bench {
namespace {

class EmptyService final
    : public v1::TensorDictService::WithCallbackMethod_Renew<v1::TensorDictService::Service> {
  grpc::ServerUnaryReactor* Renew(grpc::CallbackServerContext* context,
                                  const v1::RenewRequest* /*request*/,
                                  v1::RenewResponse* /*response*/) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

TensorDict Holding(int64_t bytes) {
  return TensorDict::FromEntries({{"x", RandomBytes(bytes)}}).value();
}

// Of a call made once a millisecond, while `bulk` runs again and again.
Figure P99Ms(const std::function<bool()>& call, const std::function<bool()>& bulk) {
  const std::jthread background([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) Require(bulk(), "a bulk transfer");
  });
  std::vector<double> rounds(5);
  for (double& p99 : rounds) {
    std::vector<double> ms(1000);
    for (double& elapsed : ms) {
      absl::SleepFor(absl::Milliseconds(1));
      const absl::Time start = absl::Now();
      Require(call(), "a call");
      elapsed = absl::ToDoubleMilliseconds(absl::Now() - start);
    }
    std::ranges::sort(ms);
    p99 = ms[ms.size() * 99 / 100];
  }
  return Median(rounds);
}

}  // namespace

void ServeEmptyCalls() {
  EmptyService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  const std::unique_ptr<grpc::Server> server = builder.RegisterService(&service).BuildAndStart();
  std::cout << "listening on 127.0.0.1:" << port << '\n' << std::flush;
  server->Wait();
}

void TinyCalls(const std::string& device) {
  const ServerProcess server(device);
  const Listener bare({ThisProgram(), std::string(kServeEmptyFlag)});
  const auto stub = v1::TensorDictService::NewStub(
      grpc::CreateChannel(bare.address(), grpc::InsecureChannelCredentials()));
  const auto empty_call = [&] {
    grpc::ClientContext context;
    v1::RenewResponse response;
    return stub->Renew(&context, {}, &response).ok();
  };
  const RemoteTensorDict tiny = server.client.Put("tiny", Holding(96)).value();
  const auto get = [&] { return tiny.GetTensor("x").value().numel() == 96; };
  const RemoteTensorDict over_grpc =
      Client::Connect(server.process.address(), {.transport = Transport::kGrpc}).value()["tiny"];
  const std::vector<Figure> ms =
      MeanMs({[&] { return over_grpc.GetTensor("x").ok(); }, empty_call}, 500);
  Report({"C++ tiny get, grpc", ms[0], "empty gRPC call", ms[1], 1.25});

  const TensorDict large = Holding(256 * kMiB);
  const Client other = Client::Connect(server.process.address()).value();
  for (const auto& [client, whose] :
       {std::pair(other, "another client's"), std::pair(server.client, "the same client's")}) {
    const auto put_and_get = [&] { return client.Put("large", large).value().Fetch().ok(); };
    Report({absl::StrCat("C++ tiny get, p99, beside ", whose, " bulk transfers"),
            P99Ms(get, put_and_get), "the target", 3, 1});
  }
}

void TinyCallsBesideRedis(const std::string& device) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no thread has started.
  const char* address = std::getenv("TDSERVE_BENCH_REDIS");
  Require(address != nullptr, "finding Redis; use ./run bench");
  const Descriptor redis = Dial(address, absl::Seconds(10)).value();
  // No client library could do less than one write and one read.
  const auto ask = [&](std::string_view command) {
    std::array<char, 256> reply{};
    send(redis.get(), command.data(), command.size(), 0);
    return recv(redis.get(), reply.data(), reply.size(), 0);
  };
  ask(absl::StrCat("SET x ", std::string(96, 'x'), "\r\n"));
  const auto redis_get = [&] { return ask("*2\r\n$3\r\nGET\r\n$1\r\nx\r\n") > 96; };

  const ServerProcess server(device);
  for (const auto& [name, transport] :
       {std::pair("direct", Transport::kDirect), std::pair("shared", Transport::kShared)}) {
    if (transport == Transport::kShared && !IsOneHost()) continue;
    const Client client =
        Client::Connect(server.process.address(), {.transport = transport}).value();
    const RemoteTensorDict tiny = client.Put("tiny", Holding(96)).value();
    const std::vector<Figure> ms =
        MeanMs({[&] { return tiny.GetTensor("x").value().numel() == 96; }, redis_get}, 500);
    Report({absl::StrCat("C++ tiny get, ", name), ms[0], "Redis GET", ms[1], 1.5});
    const auto in_a_pipeline = [&] {
      Pipeline calls(client);
      std::vector<PendingCall<Value>> got;
      while (got.size() < 100) got.push_back(calls.Get(tiny, "x"));
      return calls.Run().ok() && got.back().result()->get<at::Tensor>().numel() == 96;
    };
    const auto one_by_one = [&] {
      std::vector<Value> got;
      while (got.size() < 100) got.push_back(tiny.Get("x").value());
      return got.back().get<at::Tensor>().numel() == 96;
    };
    const std::vector<Figure> hundred = MeanMs({in_a_pipeline, one_by_one}, 5);
    Report({absl::StrCat("C++ 100 tiny gets in a pipeline, ", name), hundred[0], "one by one",
            hundred[1], 1.0 / 5});
  }
}

void ManyClients(const std::string& device) {
  const ServerProcess server(device);
  std::vector<Client> clients;
  while (clients.size() < 64) clients.push_back(Client::Connect(server.process.address()).value());
  for (const auto& [mib, trips] : {std::pair(16, 64), std::pair(1, 256)}) {
    const TensorDict td = Holding(mib * kMiB);
    const auto shared_by = [&](int count) {
      return [&, count] {
        std::vector<std::jthread> threads;
        threads.reserve(count);
        for (int i = 0; i < count; ++i) {
          threads.emplace_back([&, i] {
            for (int trip = 0; trip < trips / count; ++trip)
              Require(clients[i].Put(absl::StrCat(i), td).value().Fetch().ok(), "a round trip");
          });
        }
      };
    };
    const std::vector<Figure> ms = MedianMs({shared_by(1), shared_by(8), shared_by(64)}, 5);
    const std::array labels = {"1 client", "8 clients", "64 clients"};
    for (size_t i = 0; i < ms.size(); ++i) {
      Report({absl::StrCat("C++, ", trips, " puts and gets of ", mib, " MiB, by ", labels.at(i)),
              ms[i], "the best of the three", std::ranges::min(ms), 1 / 0.8});
    }
  }
}

// The time of a tiny get from `reader` while `count` threads call `write` without a pause.
Figure TinyGetBeside(const Client& reader, int count, const std::function<bool()>& write) {
  const RemoteTensorDict tiny = reader.Put("tiny", Holding(96)).value();
  std::vector<std::jthread> writers;
  writers.reserve(count);
  for (int i = 0; i < count; ++i) {
    writers.emplace_back([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) Require(write(), "a write");
    });
  }
  return MeanMs({[&] { return tiny.GetTensor("x").ok(); }}, 100).front();
}

void BusyName(const std::string& device) {
  const ServerProcess server(device);
  const ServerProcess other(device);
  const Client writer = Client::Connect(server.process.address()).value();

  // These writes take milliseconds each in their name's turn, so the writers wait for each other.
  TensorDict wide;
  for (int i = 0; i < 10'000; ++i)
    Require(wide.Set(absl::StrCat(i), Holding(8)).ok(), "a new entry");
  const RemoteTensorDict slow = writer.Put("slow", wide).value();
  const auto slow_write = [&] { return slow.UnflattenKeysInPlace().ok(); };
  Report({"Tiny get beside 24 writers of another name: slow writes",
          TinyGetBeside(server.client, 24, slow_write), "beside one",
          TinyGetBeside(server.client, 1, slow_write), 2});

  // These take microseconds there, so the writers fill the cores with the work of sending. Reading
  // from a server that they do not write to shows what that alone costs.
  const TensorDict rollouts = Rollouts(100'000);
  const RemoteTensorDict busy = writer.Put("busy", rollouts).value();
  const TensorDict rows = rollouts.Index(Slice{0, 64}).value();
  const auto quick_write = [&] { return busy.SetRows(Slice{0, 64}, rows).ok(); };
  const Figure beside_many = TinyGetBeside(server.client, 24, quick_write);
  const std::string work = "Tiny get beside 24 writers of another name: quick writes";
  Report({work, beside_many, "beside one", TinyGetBeside(server.client, 1, quick_write), 2});
  Report({work, beside_many, "from an idle server", TinyGetBeside(other.client, 24, quick_write)});
}

void Waiters(const std::string& device) {
  constexpr int64_t kWaiters = 1000;
  const ServerProcess idle(device);
  const ServerProcess busy(device);
  const TensorDict eight = Rollouts(8);
  // Half wait on the very name that is being written, so each write looks at their conditions.
  const Client waiting = Client::Connect(busy.process.address()).value();
  std::vector<std::jthread> waiters;
  waiters.reserve(kWaiters);
  for (int64_t i = 0; i < kWaiters; ++i) {
    waiters.emplace_back([&, i](const std::stop_token& stop) {
      waiting
          .Wait(i % 2 == 0 ? "td" : absl::StrCat("absent", i),
                {.min_rows = 100, .call = {.stop_token = stop}})
          .IgnoreError();
    });
  }
  while (busy.client.GetStatus().value().waiter_count < kWaiters) std::this_thread::yield();
  const auto round_trip = [&](const ServerProcess& server) {
    return [&] { return server.client.Put("td", eight).value().GetTensor("reward").ok(); };
  };
  const std::vector<Figure> ms = MeanMs({round_trip(busy), round_trip(idle)}, 200);
  Report({"Tiny put and get beside 1,000 waiters", ms[0], "no waiters", ms[1]});
}

}  // namespace tdserve::bench
