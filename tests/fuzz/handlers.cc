// Sequences of requests to the handlers, on a real store. Random bytes would seldom parse, let
// alone name a stored key, so the input instead chooses each field's value.

#include "server/handlers/handlers.h"

#include <array>
#include <limits>
#include <random>

#include <fuzzer/FuzzedDataProvider.h>

#include "proto/codec/value_stream.h"
#include "tests/fuzz/targets.h"
#include "tests/support/testing.h"

namespace tdserve::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

const std::vector<v1::ValueChunk>& Values() {
  static const auto* const chunks = [] {
    const TensorDict rows = Dict({{"x", Longs({2, 1, 2})},
                                  {{"n", "x"}, Counting({3, 2}, at::kFloat)},
                                  {"j", Jagged({{1}, {}, {2, 3}})},
                                  {"s", Strings({"b", "a", "b"})},
                                  {"n.y", NonTensor::Shared("all")}},
                                 {3});
    const TensorDict stack =
        Stack({rows.Index(0).value(), rows.Index(1).value(), rows.Index(2).value()});
    const int64_t many = int64_t{1} << 31;
    const std::vector<Value> values = {
        rows,
        stack,
        rows.Index(Slice{1, 2}).value(),
        rows.Index(Slice{0, 0}).value(),
        rows.Index(0).value(),
        rows.Select({"x"}).value(),
        rows.Select({"j", "s"}).value(),
        Dict({{"n", stack}, {"x", Longs({1, 1, 1})}}, {3}),
        Stack({rows, rows}, 1),
        Stack({rows, rows.Index(Slice{1}).value()}),
        Stack({stack, stack}),
        Stack({Dict({{"x", Scalar(1)}}), Dict({{"s", Floats({1})}})}),
        Dict({{"x", at::empty({many, 0})}, {"s", NonTensor::Shared("all")}}, {many}),
        Dict({}),
        Dict({}, {3, 0}),
        Dict({{"k", Longs({0, 1, 2})}, {"x", Longs({2, 1, 2})}, {"j", Counting({3, 2})}}, {3}),
        Dict({{"k", Longs({3, 4})}, {"j", Jagged({{1}, {2, 3}})}, {"s", Strings({"a", "b"})}}, {2}),
        Stack({Dict({{"k", Scalar(7)}, {"x", Scalar(1)}}), Dict({{"k", Scalar(12)}})}),
        Longs({5, 6, 7}),
        Scalar(1),
        Jagged({{1}, {2}, {3, 4}}),
        Strings({"p", "q", "r"}),
        NonTensor::Shared(1.5),
        Value(),
        Value(Value::List{Scalar(1)}),
        Value(Value::List{rows}),  // As Import takes them.
        Value(Value::List{rows, rows})};
    auto* encoded = new std::vector<v1::ValueChunk>;
    for (const Value& value : values) encoded->push_back(EncodeWhole(value).value());
    return encoded;
  }();
  return *chunks;
}

class Session {
 public:
  explicit Session(std::string_view input)
      : input_(reinterpret_cast<const uint8_t*>(input.data()), input.size()) {}

  void Run() {
    for (const char* name : {"a", "b"}) {
      const TensorDict td = DecodeWhole(Values()[Below(15)], c10::kCPU)->get<TensorDict>();
      Require(store_.Put(name, Table(td), {}).ok(), "the first put");
    }
    Queue queue =
        Queue::Create({.key = "k", .consumers = {"a", "b"}, .max_rows = 7, .max_deliveries = 2},
                      c10::kCPU)
            .value();
    Require(store_.AddQueue("q", std::make_shared<LiveQueue>(std::move(queue)), /*is_durable=*/true)
                .ok(),
            "the queue");
    const ReplaySettings settings{
        .max_rows = 8,
        .alpha = 0.5,
        .episode = Below(2) == 0 ? std::optional<NestedKey>("a") : std::nullopt,
        .samples_per_insert = 2,
        .slack = 4};
    store_.MakeReplay("b", Replay::Create(settings).value())
        .IgnoreError();  // It may not have such rows.
    for (int calls = 0; calls < 24 && input_.remaining_bytes() > 0; ++calls) {
      std::apply([this](auto... each) { CallOneOf(each...); }, handlers::kAll);
    }
    for (const char* name : {"a", "b"}) {
      v1::FetchRequest request;
      request.mutable_view()->set_name(name);
      RequireExpected(
          CatchErrors([&] { return Finish(handlers::Fetch(context_, request), request); }));
    }
  }

 private:
  size_t Below(size_t bound) { return input_.ConsumeIntegralInRange<size_t>(0, bound - 1); }

  template <typename... Methods>
  void CallOneOf(Methods... methods) {
    size_t choice = Below(sizeof...(methods));
    ((choice-- == 0 ? Call(methods) : void()), ...);
  }

  template <typename Request, typename Result>
  void Call(Handler<Request, Result> method) {
    Request request;
    Fill(request);
    if constexpr (requires { request.name(); }) {
      if (Request::descriptor()->file() == v1::QueueSettings::descriptor()->file() && Below(8) < 7)
        request.set_name("q");
    }
    handlers::TendQueue(context_, "q");
    const uint64_t before = store_.TakeSnapshot().last_version;
    const absl::Status status =
        CatchErrors([&] { return Finish(method(context_, request), request); });
    RequireExpected(WithContext(status, request.GetTypeName()));
    Require(status.ok() || store_.TakeSnapshot().last_version == before, "a failed call wrote");
  }

  template <typename Response, typename Request>
  absl::Status Finish(const absl::StatusOr<Response>& response, const Request& /*request*/) {
    TD_RETURN_IF_ERROR(response.status());
    if constexpr (requires { response->result(); }) result_ = response->result().name();
    return absl::OkStatus();
  }

  template <typename Response, typename Request>
  absl::Status Finish(absl::StatusOr<Deferred<Response>> work, const Request& /*request*/) {
    TD_RETURN_IF_ERROR(work.status());
    std::move(work->start)([](const absl::StatusOr<Response>& /*outcome*/) {});
    return absl::OkStatus();
  }

  // What the server sends, a client must be able to read.
  template <typename Response, typename Request>
  absl::Status Finish(absl::StatusOr<Producer<Response>> producer, const Request& /*request*/) {
    TD_RETURN_IF_ERROR(producer.status());
    ValueReader reader(c10::kCPU);
    absl::Status read;
    for (bool more = true; more;) {
      Response response;
      TD_ASSIGN_OR_RETURN(more, producer->next(response));
      if constexpr (requires { response.value(); }) {
        if (read.ok()) read = reader.Add(*response.mutable_value());
        if (read.ok() && !more) read = reader.Finish().status();
      }
    }
    Require(read.ok() || absl::IsResourceExhausted(read), read.message());
    return absl::OkStatus();
  }

  template <typename Response, typename Request>
  absl::Status Finish(absl::StatusOr<Upload<Response>> upload, const Request& request) {
    TD_RETURN_IF_ERROR(upload.status());
    Value value = std::move(upload->source);
    if (value.is_none()) {
      TD_ASSIGN_OR_RETURN(value, DecodeWhole(request.value(), upload->device));
    }
    return Finish(std::move(upload->commit)(std::move(value)), request);
  }

  template <typename Response, typename Request>
  absl::Status Finish(absl::StatusOr<Blocking<Response>> work, const Request& request) {
    TD_RETURN_IF_ERROR(work.status());
    TD_ASSIGN_OR_RETURN(auto commit, work->prepare());
    if (commit) return Finish(std::move(commit)(), request);
    Require(!work->describe_shortfall().empty(), "a timeout's message");
    return absl::OkStatus();
  }

  template <typename Response, typename Request>
  absl::Status Finish(absl::StatusOr<Awaited<Response>> awaited, const Request& request) {
    TD_RETURN_IF_ERROR(awaited.status());
    TD_ASSIGN_OR_RETURN(const Version version, store_.Read(request.name()));
    TD_ASSIGN_OR_RETURN(const std::optional<Response> response, awaited->attempt(version));
    if (response) result_ = response->result().name();
    return absl::OkStatus();
  }

  int64_t Number() {
    constexpr auto kEdges =
        std::to_array<int64_t>({0, 1, 2, 3, -1, -3, 4, 7, 12, 4096, int64_t{1} << 31,
                                int64_t{1} << 60, INT64_MAX, INT64_MIN});
    const size_t choice = Below(2 * kEdges.size());
    return choice < kEdges.size() ? kEdges.at(choice) : static_cast<int64_t>(choice % 3);
  }

  std::string Text(const FieldDescriptor& field) {
    const bool is_name = field.name() != "parts" && field.name() != "separator";
    const std::vector<std::string> words =
        is_name ? std::vector<std::string>{"a", "b", result_}
                : std::vector<std::string>{"x", "n", "j", "s", "n.y", "y", ".", ""};
    const size_t choice = Below((4 * words.size()) + 1);
    return choice < 4 * words.size() ? words[choice % words.size()]
                                     : input_.ConsumeRandomLengthString(8);
  }

  void Fill(Message& message) {
    if (auto* chunk = google::protobuf::DynamicCastMessage<v1::ValueChunk>(&message)) {
      *chunk = Values()[Below(Values().size())];
      return;
    }
    const google::protobuf::Descriptor& type = *message.GetDescriptor();
    if (type.real_oneof_decl_count() > 0) {
      const google::protobuf::OneofDescriptor& choices = *type.oneof_decl(0);
      Add(message, *choices.field(static_cast<int>(Below(choices.field_count()))));
    }
    // An upload has either.
    const bool has_source = type.FindFieldByName("value") == nullptr || Below(4) == 3;
    for (int i = 0; i < type.field_count(); ++i) {
      const FieldDescriptor& field = *type.field(i);
      if (field.real_containing_oneof() != nullptr) continue;
      if (type.FindFieldByName("source") != nullptr &&
          field.name() == (has_source ? "value" : "source")) {
        continue;
      }
      const bool is_optional = field.has_presence() && field.message_type() == nullptr;
      size_t count = field.is_repeated() ? Below(4) : is_optional ? Below(4) / 3 : 1;
      if (field.name() == "parts") count = std::to_array({1, 1, 2, 0}).at(count);
      if (field.name() == "renamed_to" || field.name() == "steps" || field.name() == "padding" ||
          field.name() == "by_key" || field.name() == "operands" || field.name() == "strings")
        count *= Below(2);
      // Most takes with all their options would be refused for those.
      if (&type == v1::TakeWorkRequest::descriptor() && field.number() > 3) count = Below(4) / 3;
      while (count-- > 0) Add(message, field);
    }
  }

  void Add(Message& message, const FieldDescriptor& field) {
    using Reflection = google::protobuf::Reflection;
    const Reflection& reflection = *message.GetReflection();
    const auto put = [&](auto set, auto add, auto value) {
      (reflection.*(field.is_repeated() ? add : set))(&message, &field, value);
    };
    switch (field.cpp_type()) {
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return Fill(field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                        : *reflection.MutableMessage(&message, &field));
      case FieldDescriptor::CPPTYPE_STRING:
        return field.is_repeated() ? reflection.AddString(&message, &field, Text(field))
                                   : reflection.SetString(&message, &field, Text(field));
      case FieldDescriptor::CPPTYPE_BOOL:
        return put(&Reflection::SetBool, &Reflection::AddBool, input_.ConsumeBool());
      case FieldDescriptor::CPPTYPE_ENUM:
        return put(&Reflection::SetEnumValue, &Reflection::AddEnumValue,
                   static_cast<int>(Below(field.enum_type()->value_count() + 1)));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return put(&Reflection::SetDouble, &Reflection::AddDouble,
                   Below(8) == 7 ? std::numeric_limits<double>::quiet_NaN()
                                 : static_cast<double>(Number()));
      case FieldDescriptor::CPPTYPE_INT32:
        return put(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<int32_t>(Number()));
      case FieldDescriptor::CPPTYPE_UINT32:
        return put(&Reflection::SetUInt32, &Reflection::AddUInt32, static_cast<uint32_t>(Number()));
      case FieldDescriptor::CPPTYPE_UINT64:
        return put(&Reflection::SetUInt64, &Reflection::AddUInt64,
                   Below(2) == 0 ? store_.TakeSnapshot().last_version - Below(3) : Number());
      default:
        return put(&Reflection::SetInt64, &Reflection::AddInt64, Number());
    }
  }

  FuzzedDataProvider input_;
  std::string result_;
  SmallServer server_;
  Store store_{{.clock = [] { return absl::FromUnixSeconds(1); }}};
  Quotas quotas_;
  Log log_{nullptr};
  Checkpointer checkpointer_{store_, log_};
  Monitor monitor_{store_, server_.budget(), c10::kCPU, quotas_, checkpointer_};
  LaneTickets tickets_;
  Outcomes outcomes_{absl::Minutes(1), [this] { return store_.Now(); }};
  Metrics metrics_{monitor_};
  handlers::Context context_{store_,        server_.budget(), c10::kCPU, monitor_,
                             checkpointer_, tickets_,         outcomes_, metrics_};
};

}  // namespace

void Requests(std::string_view input) {
  Values();  // Outside the session's budget.
  Session(input).Run();
}

std::string RequestsSeed(uint32_t seed) {
  std::mt19937 random(seed);
  std::string bytes(200, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

}  // namespace tdserve::fuzz
