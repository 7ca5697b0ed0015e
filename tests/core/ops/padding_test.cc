#include "tests/support/subject.h"

namespace tdserve {
namespace {

class Padding : public ContractTest {};
IN_EACH_SETTING(Padding);

TEST_P(Padding, TheLongestKeyThatFitsGivesTheValue) {
  const JaggedTensor rows = Jagged({{1}, {2, 3}});
  const auto td = Make(Dict({{"a", rows}, {{"n", "b"}, rows}, {{"n", "c"}, rows}}, {2}));
  const PadOptions options{.value = 7, .by_key = {{"n", 8}, {{"n", "c"}, 9}}};
  const auto padded = [](int64_t value) { return Longs({1, value, 2, 3}).view({2, 2}); };
  EXPECT_SAME(td->Pad(options)->values,
              Dict({{"a", padded(7)}, {{"n", "b"}, padded(8)}, {{"n", "c"}, padded(9)}}, {2}));
  EXPECT_SAME(td->Get({"n", "b"}, {.as = GetAs::kPaddedTensor, .padding = options}), padded(8));
  EXPECT_ERROR(td->Pad({.by_key = {{{"n", "x"}, 1}}}), kKeyNotFound,
               R"(the keys under "n" are "b", "c")");
}

TEST_P(Padding, EpisodesKeepTheirTimeDimension) {
  const auto episode = [](const std::vector<std::string>& words, const char* task) {
    return Dict({{"word", Strings(words)}, {"task", NonTensor::Shared(task)}}, {std::ssize(words)});
  };
  const auto td = Make(Stack({episode({"a", "b"}, "x"), episode({"c"}, "y")}));
  EXPECT_SAME(td->Pad({.side = PaddingSide::kLeft})->values,
              Dict({{"word", NonTensor::Stack({"a", "b", {}, "c"}, {2, 2}).value()},
                    {"task", NonTensor::Stack({"x", "x", "y", "y"}, {2, 2}).value()}},
                   {2, 2}));
  using List = NonTensorValue::List;
  EXPECT_SAME(td->Get("word", {}), NonTensor::Stack({List{"a", "b"}, List{"c"}}));
}

}  // namespace
}  // namespace tdserve
