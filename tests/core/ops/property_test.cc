// Laws that hold for every tensordict, on seeded random ones.

#include <map>

#include "core/memory/memory.h"
#include "core/model/node.h"
#include "tests/support/random_tree.h"
#include "tests/support/subject.h"

namespace tdserve {
namespace {

constexpr uint32_t kSeeds = 150;

// Each leaf's content by its place, which counts the members of lazy stacks.
void CollectLeaves(const TensorDict& td, const std::string& place,
                   std::multimap<std::string, std::string>& leaves) {
  for (size_t i = 0; i < td.members().size(); ++i)
    CollectLeaves(td.members()[i], absl::StrCat(place, "#", i), leaves);
  for (const auto& [name, value] : EntriesOf(td).items()) {
    if (const auto* nested = value.get_if<TensorDict>()) {
      CollectLeaves(*nested, absl::StrCat(place, "/", name), leaves);
    } else {
      leaves.emplace(absl::StrCat(place, "/", name), Dump(value));
    }
  }
}

std::multimap<std::string, std::string> LeavesOf(const std::vector<TensorDict>& tds) {
  std::multimap<std::string, std::string> leaves;
  for (const TensorDict& td : tds) CollectLeaves(td, "", leaves);
  return leaves;
}

// A dense tree, or a lazy stack of them.
TensorDict TreeOrStack(RandomTrees& random) {
  const Shape batch_size = random.BatchSize();
  const TensorDict tree = random.Tree(batch_size);
  return random.Below(3) == 0 ? Stack({tree, tree}, random.Below(std::ssize(batch_size) + 1))
                              : tree;
}

class Property : public ContractTest {};
IN_EACH_SETTING(Property);

TEST_P(Property, WhatIsPutComesBack) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    RandomTrees random(seed, {});
    const TensorDict td = random.Tree(random.BatchSize());
    EXPECT_SAME(Make(td)->Content(), td) << "seed " << seed;
  }
}

TEST_P(Property, PartsPartitionTheLeaves) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    RandomTrees random(seed, {.lazy_stacks = false});
    const TensorDict td = TreeOrStack(random);
    const std::vector<NestedKey> keys = td.Keys({.include_nested = true}).List();
    std::vector<KeySet> sets;
    for (int64_t count = random.Below(4); count > 0; --count) {
      std::vector<NestedKey> picked = {"missing"};
      for (int i = 0; i < 3 && !keys.empty(); ++i)
        picked.push_back(keys[random.Below(std::ssize(keys))]);
      sets.push_back(random.Below(3) == 0
                         ? KeySet::Where([&](const EntryInfo&) { return random.Below(2) == 0; })
                         : KeySet::Keys(picked));
    }
    const auto subject = Make(td);
    const auto parts =
        subject->SplitKeys(sets, {.strict = false, .reproduce_struct = random.Below(2) == 0});
    ASSERT_OK(parts) << "seed " << seed;
    EXPECT_EQ(parts->size(), sets.size() + 1);
    EXPECT_EQ(LeavesOf(*parts), LeavesOf({td})) << "seed " << seed;
    EXPECT_SAME(subject->Content(), td) << "seed " << seed;
  }
}

TEST_P(Property, GroupsPartitionTheRows) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    RandomTrees random(seed, {});
    std::vector<int64_t> keys(1 + random.Below(9));
    std::map<int64_t, std::vector<int64_t>> rows_by_key;
    for (int64_t row = 0; row < std::ssize(keys); ++row) {
      keys[row] = random.Below(4) - 2;
      rows_by_key[keys[row]].push_back(row);
    }
    TensorDict td = random.Tree({std::ssize(keys)});
    ASSERT_OK(td.Set(
        "key", seed % 2 == 0 ? Value(Longs(keys)) : NonTensor::Stack({keys.begin(), keys.end()})));
    const FetchedGroups grouped = Make(td)->GroupBy("key").value();
    ASSERT_EQ(grouped.groups.size(), rows_by_key.size());
    auto group = grouped.groups.begin();
    for (const auto& [key, rows] : rows_by_key) {
      ASSERT_EQ(group->batch_size(), Shape{std::ssize(rows)});
      for (int64_t i = 0; i < std::ssize(rows); ++i)
        EXPECT_SAME(group->Index(i), td.Index(rows[i]));
      ++group;
    }
  }
}

TEST_P(Property, FlattenUndoesUnflatten) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    RandomTrees random(seed, {.lazy_stacks = false, .empty_tensordicts = false});
    const TensorDict tree = TreeOrStack(random);
    const TensorDict flat = Make(tree)->FlattenKeys("/").value();
    const TensorDict nested = Make(flat)->UnflattenKeys("/").value();
    EXPECT_EQ(LeavesOf({nested}), LeavesOf({tree}));
    EXPECT_EQ(LeavesOf({Make(nested)->FlattenKeys("/").value()}), LeavesOf({flat}));
  }
}

}  // namespace
}  // namespace tdserve
