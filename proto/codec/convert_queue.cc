#include "proto/codec/convert_queue.h"

#include "core/base/errors.h"
#include "core/base/limits.h"

namespace tdserve {
namespace {

// Core lists the tests in the wire's order, without "unspecified".
static_assert(static_cast<int>(Condition::Test::kNot) + 1 == v1::Condition::Test_MAX);

// A value takes a few bytes in a message, and a hundred in a set.
constexpr int kMaxValuesInCondition = 1 << 20;
constexpr int kMaxOperands = 256;

void SetLiteral(const NonTensorValue& value, v1::Condition::Literal& literal) {
  if (const auto* text = value.get_if<std::string>()) literal.set_text(*text);
  if (const auto* number = value.get_if<double>()) literal.set_number(*number);
  if (const auto* integer = value.get_if<int64_t>()) literal.set_integer(*integer);
  if (const auto* flag = value.get_if<bool>()) literal.set_integer(*flag ? 1 : 0);
}

NonTensorValue ValueOf(const v1::Condition::Literal& literal) {
  if (literal.has_text()) return literal.text();
  if (literal.has_number()) return literal.number();
  return literal.has_integer() ? literal.integer() : NonTensorValue();
}

absl::StatusOr<Condition> ConditionOf(const v1::Condition& message, int64_t& value_count) {
  if (message.test() == v1::Condition::TEST_UNSPECIFIED ||
      !v1::Condition::Test_IsValid(message.test()))
    return Malformed("a condition has the unknown test ", static_cast<int>(message.test()));
  value_count += message.values_size();
  if (value_count > kMaxValuesInCondition || message.operands_size() > kMaxOperands) {
    return Error(Reason::kLimitExceeded, "a condition has more than ", kMaxValuesInCondition,
                 " values or ", kMaxOperands, " parts");
  }
  Condition condition{static_cast<Condition::Test>(message.test() - 1), FromProto(message.key())};
  for (const v1::Condition::Literal& literal : message.values())
    condition.values.push_back(ValueOf(literal));
  for (const v1::Condition& operand : message.operands()) {
    TD_ASSIGN_OR_RETURN(condition.operands.emplace_back(), ConditionOf(operand, value_count));
  }
  return condition;
}

}  // namespace

v1::RowKeys ToProto(const RowKeys& keys) {
  v1::RowKeys message;
  if (const auto* integers = std::get_if<std::vector<int64_t>>(&keys))
    message.mutable_integers()->Assign(integers->begin(), integers->end());
  if (const auto* strings = std::get_if<std::vector<std::string>>(&keys))
    message.mutable_strings()->Assign(strings->begin(), strings->end());
  return message;
}

absl::StatusOr<RowKeys> FromProto(const v1::RowKeys& keys) {
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_index_rows, keys.integers_size() + keys.strings_size(), "keys"));
  TD_RETURN_IF_ERROR(
      CountNonTensorValues({keys.integers_size() + keys.strings_size(), 2}).status());
  if (keys.strings().empty())
    return std::vector<int64_t>(keys.integers().begin(), keys.integers().end());
  if (!keys.integers().empty()) return Malformed("the keys are both integers and strings");
  return std::vector<std::string>(keys.strings().begin(), keys.strings().end());
}

v1::Condition ToProto(const Condition& condition) {
  v1::Condition message;
  message.set_test(static_cast<v1::Condition::Test>(static_cast<int>(condition.test) + 1));
  *message.mutable_key() = ToProto(condition.key);
  for (const NonTensorValue& value : condition.values) SetLiteral(value, *message.add_values());
  for (const Condition& operand : condition.operands) *message.add_operands() = ToProto(operand);
  return message;
}

absl::StatusOr<Condition> FromProto(const v1::Condition& condition) {
  int64_t value_count = 0;
  return ConditionOf(condition, value_count);
}

v1::QueueSettings ToProto(const QueueSettings& settings) {
  v1::QueueSettings message;
  *message.mutable_key() = ToProto(settings.key);
  message.mutable_consumers()->mutable_names()->Assign(settings.consumers.begin(),
                                                       settings.consumers.end());
  if (settings.max_rows) message.set_max_rows(*settings.max_rows);
  message.set_max_deliveries(settings.max_deliveries);
  return message;
}

QueueSettings FromProto(const v1::QueueSettings& settings, QueueSettings defaults) {
  if (settings.has_key()) defaults.key = FromProto(settings.key());
  if (settings.has_consumers())
    defaults.consumers.assign(settings.consumers().names().begin(),
                              settings.consumers().names().end());
  if (settings.has_max_rows()) defaults.max_rows = settings.max_rows();
  if (settings.has_max_deliveries()) defaults.max_deliveries = settings.max_deliveries();
  return defaults;
}

v1::TakeWorkRequest ToProto(const WorkQuery& query) {
  v1::TakeWorkRequest request;
  request.set_consumer(query.consumer);
  if (query.select) *request.mutable_select()->mutable_keys() = ToProto(*query.select);
  *request.mutable_where() = ToProto(query.where);
  if (query.group_by) *request.mutable_group_by() = ToProto(*query.group_by);
  request.set_group_size(query.group_size);
  if (query.group_timeout != absl::InfiniteDuration())
    request.set_group_timeout_ms(absl::ToInt64Milliseconds(query.group_timeout));
  if (query.part) {
    request.mutable_part()->set_rank(query.part->rank);
    request.mutable_part()->set_size(query.part->size);
    request.mutable_part()->set_step(query.part->step);
  }
  if (query.balance_by) *request.mutable_balance_by() = ToProto(*query.balance_by);
  return request;
}

absl::StatusOr<WorkQuery> FromProto(const v1::TakeWorkRequest& request) {
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_queue_columns, request.select().keys_size(), "columns"));
  WorkQuery query{.consumer = request.consumer(), .group_size = request.group_size()};
  if (request.has_select()) query.select = FromProto(request.select().keys());
  if (request.has_where()) {
    TD_ASSIGN_OR_RETURN(query.where, FromProto(request.where()));
  }
  if (request.has_group_by()) query.group_by = FromProto(request.group_by());
  if (request.has_group_timeout_ms())
    query.group_timeout = absl::Milliseconds(request.group_timeout_ms());
  if (request.has_part())
    query.part = {request.part().rank(), request.part().size(), request.part().step()};
  if (request.has_balance_by()) query.balance_by = FromProto(request.balance_by());
  return query;
}

v1::CountQueueResponse ToProto(const QueueCounts& counts) {
  v1::CountQueueResponse message;
  *message.mutable_settings() = ToProto(counts.settings);
  message.set_rows(counts.rows);
  message.set_finished(counts.is_finished);
  message.set_waiting_appends(counts.waiting_appends);
  for (const ConsumerCounts& consumer : counts.consumers) {
    v1::CountQueueResponse::Consumer& own = *message.add_consumers();
    own.set_name(consumer.name);
    own.set_pending(consumer.pending);
    own.set_leased(consumer.leased);
    own.set_failed(consumer.failed);
    own.set_waiting_takers(consumer.waiting_takers);
    own.set_ready(consumer.ready);
    own.set_unmatched(consumer.unmatched);
    own.set_in_incomplete_groups(consumer.in_incomplete_groups);
    if (consumer.complete_groups) own.set_complete_groups(*consumer.complete_groups);
    for (const auto& [column, rows] : consumer.lacking) {
      v1::CountQueueResponse::Lacking& lacking = *own.add_lacking();
      *lacking.mutable_column() = ToProto(column);
      lacking.set_rows(rows);
    }
  }
  for (const auto& [entry, held_bytes] : counts.columns) {
    v1::CountQueueResponse::Column& column = *message.add_columns();
    *column.mutable_entry() = ToProto(entry);
    column.set_held_bytes(held_bytes);
  }
  return message;
}

absl::StatusOr<QueueCounts> FromProto(const v1::CountQueueResponse& counts, c10::Device device) {
  QueueCounts converted{.settings = FromProto(counts.settings(), {}),
                        .rows = counts.rows(),
                        .is_finished = counts.finished(),
                        .waiting_appends = counts.waiting_appends()};
  for (const v1::CountQueueResponse::Consumer& own : counts.consumers()) {
    ConsumerCounts& consumer = converted.consumers.emplace_back(
        ConsumerCounts{.name = own.name(),
                       .pending = own.pending(),
                       .leased = own.leased(),
                       .failed = own.failed(),
                       .waiting_takers = own.waiting_takers(),
                       .ready = own.ready(),
                       .unmatched = own.unmatched(),
                       .in_incomplete_groups = own.in_incomplete_groups()});
    if (own.has_complete_groups()) consumer.complete_groups = own.complete_groups();
    for (const v1::CountQueueResponse::Lacking& lacking : own.lacking())
      consumer.lacking.push_back({FromProto(lacking.column()), lacking.rows()});
  }
  for (const v1::CountQueueResponse::Column& column : counts.columns()) {
    TD_ASSIGN_OR_RETURN(EntryInfo entry, FromProto(column.entry(), device));
    converted.columns.push_back({std::move(entry), column.held_bytes()});
  }
  return converted;
}

}  // namespace tdserve
