#include <filesystem>
#include <fstream>

#include <absl/strings/str_replace.h>

#include "core/base/file.h"
#include "core/base/names.h"
#include "tests/support/random_tree.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

TensorDict Rows(int64_t first, int64_t count) {
  const std::vector<std::vector<int64_t>> ragged(count, {first, first});
  return Dict({{"x", Counting({count}).add(first)},
               {"j", Jagged(ragged)},
               {"s", Strings(std::vector<std::string>(count, absl::StrCat(first)))}},
              {count});
}

class Checkpoints : public DeviceTest {
 public:
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;

 protected:
  Checkpoints() { Restart(); }
  ~Checkpoints() override {
    server_.reset();
    fs::remove_all(folder_);
  }

  void Restart(ServerOptions options = {}) {
    server_.reset();
    options.data_dir = folder_;
    options.clock = clock_.AsFunction();
    server_ = std::make_unique<TestServer>(GetParam(), options);
  }
  const Client& client() const { return server_->client(); }
  int64_t Save() const { return client().Checkpoint().value().written_bytes; }

  std::string StartError() const {
    return std::string(
        Server::Start({.listen = "127.0.0.1:0", .device = GetParam(), .data_dir = folder_})
            .status()
            .message());
  }

  // Each file's content, by name.
  std::map<std::string, std::string> Files() const {
    std::map<std::string, std::string> files;
    for (const fs::directory_entry& file : fs::directory_iterator(folder_))
      files[file.path().filename()] = File::Read(file).value();
    return files;
  }

  // Every name's settings and content.
  std::string Everything() const {
    std::string text;
    const std::vector<TensorDictInfo> infos = client().List().value();
    for (const TensorDictInfo& info : infos) {
      absl::StrAppend(&text, info.name, " ", info.version, " ", info.is_locked, " ", info.device,
                      " ", info.first_row_id.value_or(-1), " ", info.max_rows.value_or(-1), " ",
                      absl::Floor(info.expires_in, absl::Seconds(1)), " ",
                      Dump(client()[info.name].Fetch()), "\n");
    }
    return text;
  }

  const fs::path folder_ = fs::path(testing::TempDir()) / ("tdserve-" + RandomId());
  FakeClock clock_;
  std::unique_ptr<TestServer> server_;
};
ON_EACH_DEVICE(Checkpoints);

TEST_P(Checkpoints, NamesComeBackWithTheirContentAndSettings) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    RandomTrees random(seed, {});
    server_->Put(random.Tree(random.BatchSize()), absl::StrCat("../tree/\n", seed));
  }
  ASSERT_OK(client()
                .Put("on host", Rows(0, 2),
                     {.ttl = absl::Milliseconds(3'600'500), .placement = Placement::kHost})
                ->Lock());
  for (int64_t i = 0; i < 41; ++i)
    ASSERT_OK(client().Append("buffer", Rows(i, 2), {.max_rows = 61}));
  const RemoteTensorDict result = client()["buffer"].Snapshot().value();
  const std::string before = Everything();
  Restart();
  EXPECT_EQ(Everything(), before);
  EXPECT_EQ(server_->ResultCount(), 0);
  EXPECT_EQ(Save(), 0);
  // The clock has stood still, so only the checkpoint can keep versions from repeating.
  const uint64_t restored = client()["buffer"].Stat()->version;
  const Appended appended = client().Append("buffer", Rows(0, 1)).value();
  EXPECT_GT(appended.version, restored);
  EXPECT_EQ(std::tie(appended.first_row_id, appended.row_count), std::make_tuple(82, 61));
}

TEST_P(Checkpoints, EveryKindOfChangeIsSavedWhateverWasSavedBefore) {
  RandomTrees random(7, {});
  for (int64_t step = 0; step < 60; ++step) {
    const RemoteTensorDict td = client()["td"];
    for (int64_t i = random.Below(3); i >= 0; --i)
      ASSERT_OK(client().Append("td", Rows(step, 3 + random.Below(4)), {.max_rows = 60}));
    Save();
    const int64_t rows = td.Stat()->batch_size[0];
    const std::array<std::function<absl::Status()>, 7> changes = {
        [&] { return td.Take(2).status(); },
        [&] { return td.SetRows(random.Below(rows), Dict({{"x", Scalar(-step)}})).status(); },
        [&] { return td.SetRows(RowIndex::Rows({-1}), Rows(-step, 1)).status(); },
        [&] { return td.Set("x", Counting({rows}).mul(step)).status(); },
        [&] { return td.Select({"s", "x", "j"}).SaveAs("td").status(); },
        [&] { return td.Index(Slice{.start = 1}).SaveAs("copy").status(); },
        [&] { return client().Append("td", Rows(step, 1)).status(); }};
    ASSERT_OK(changes.at(step % changes.size())());
    if (step % 5 > 2) continue;
    const std::string before = Everything();
    Restart();
    ASSERT_EQ(Everything(), before) << step;
  }
}

TEST_P(Checkpoints, OnlyWhatChangedIsWrittenAgain) {
  constexpr int64_t kMiB = 1 << 20;
  const auto rows = [](int64_t count) { return Dict({{"x", Counting({count, 128})}}, {count}); };
  for (int i = 0; i < 20; ++i) ASSERT_OK(client().Append("appended", rows(2048)));
  server_->Put(rows(40'960), "put");
  EXPECT_EQ(Save() / kMiB, 80);
  for (const bool restarts : {false, true}) {
    if (restarts) Restart();
    for (const char* name : {"appended", "put"}) {
      ASSERT_OK(client()[name].Take(7));
      EXPECT_EQ(Save(), 0);
      ASSERT_OK(client()[name].SetRows(RowIndex::Rows({20'000}), rows(1)));
      EXPECT_THAT(Save(), testing::AllOf(testing::Gt(3 * kMiB), testing::Lt(5 * kMiB)));
      EXPECT_EQ(Save(), 0);
    }
  }
  ASSERT_OK(client()["put"].Lock());
  EXPECT_EQ(Save(), 0);
  const TensorDict before = client()["put"].Fetch().value();
  Restart();
  EXPECT_TRUE(client()["put"].GetTensor("x")->equal(before.GetTensor("x").value()));
}

TEST_P(Checkpoints, ALargeNameOfEveryKindComesBackFromItsSections) {
  TensorDict td = Rows(0, 6);
  ASSERT_OK(td.Set({"large", "bytes"}, at::ones({6, 2 << 20}, at::kByte)));
  ASSERT_OK(td.Set("shared", NonTensor::Shared("one")));
  std::vector<TensorDict> members(6);
  for (int64_t i = 0; i < 6; ++i) members[i] = Dict({{absl::StrCat("k", i / 4), Counting({i})}});
  ASSERT_OK(td.Set("stack", Stack(members)));
  server_->Put(td);
  Restart();
  EXPECT_GT(std::distance(fs::directory_iterator(folder_), {}), 4);
  EXPECT_SAME(client()["td"].Fetch(), td);
  EXPECT_EQ(Save(), 0);
}

TEST_P(Checkpoints, DeletedAndExpiredNamesStayAwayAndOthersFilesStay) {
  server_->Put(Rows(0, 1), "deleted");
  ASSERT_OK(client().Put("brief", Rows(0, 1), {.ttl = absl::Seconds(5)}));
  std::ofstream(folder_ / "model.safetensors") << "somebody else's";
  Save();
  ASSERT_OK(client().Delete("deleted"));
  server_.reset();
  clock_.Advance(absl::Seconds(6));
  Restart();
  EXPECT_EQ(Everything(), "");
  Save();
  EXPECT_THAT(Files(), testing::ElementsAre(testing::Key("checkpoint.json"), testing::Key("lock"),
                                            testing::Key("model.safetensors")));
}

TEST_P(Checkpoints, ADamagedMissingOrNewerFileStopsTheStartAndNothingIsTouched) {
  server_->Put(Rows(0, 3), "a");
  server_->Put(Rows(1, 3), "b");
  server_.reset();
  std::map<std::string, std::string> good = Files();
  good.erase("lock");
  for (const auto& [name, content] : good) {
    const std::string newer = absl::StrReplaceAll(
        content,
        {{"format_version\": 1", "format_version\": 9"}, {"version\\\":1", "version\\\":9"}});
    std::vector<std::optional<std::string>> spoiled = {
        std::nullopt, "", content.substr(0, content.size() - 3), newer};
    for (const auto& [other, other_content] : good) {
      if (other != name) spoiled.emplace_back(other_content);
    }
    for (const size_t position :
         {content.find("checksum") + 14, content.size() / 2, content.size() - 2}) {
      std::string flipped = content;
      flipped[position] ^= 1;
      spoiled.emplace_back(std::move(flipped));
    }
    for (const std::optional<std::string>& bytes : spoiled) {
      fs::remove(folder_ / name);
      if (bytes) std::ofstream(folder_ / name) << *bytes;
      const auto before = Files();
      EXPECT_THAT(StartError(), HasSubstr(name));
      EXPECT_EQ(Files(), before);
    }
    std::ofstream(folder_ / name) << newer;
    EXPECT_THAT(StartError(), HasSubstr("format version 9"));
    std::ofstream(folder_ / name) << content;
  }
  Restart();
  EXPECT_SAME(client()["b"].Fetch(), Rows(1, 3));
}

TEST_P(Checkpoints, NoLimitKeepsStoredDataFromOpening) {
  server_->Put(
      Dict({{{"deep", "er"}, Counting({10, 10})}, {"s", Strings({std::string(999, 's')})}}));
  Restart({.limits = {.max_bytes = 100,
                      .max_metadata_bytes = 100,
                      .max_key_bytes = 1,
                      .max_key_depth = 1,
                      .max_rank = 1,
                      .max_entries = 1}});
  EXPECT_EQ(server_->UsedBytes(), 800);
  EXPECT_OK(client().Delete("td"));
}

TEST_P(Checkpoints, ANameAndItsSavedCopyShareAFileAndMemoryUntilOneIsWritten) {
  const TensorDict weights = Dict({{"x", Counting({100})}}, {100});
  ASSERT_OK(server_->Put(weights).SaveAs("best"));
  Restart();
  EXPECT_EQ(std::make_pair(server_->UsedBytes(), Files().size()), std::make_pair(800L, 3UL));
  ASSERT_OK(client()["td"].SetRows(0, Dict({{"x", Scalar(7)}})));
  Restart();
  EXPECT_SAME(client()["best"].Fetch(), weights);
  EXPECT_SAME(client()["td"].Index(0).GetTensor("x"), Scalar(7));
}

TEST_P(Checkpoints, TwoServersCannotShareAFolder) {
  EXPECT_THAT(StartError(), HasSubstr(folder_.string() + ": another server is using it"));
  EXPECT_OK(server_->Stop());
  EXPECT_EQ(StartError(), "");
}

TEST_P(Checkpoints, TheyComeAtIntervalsAndReportTheirAge) {
  clock_.Advance(absl::Minutes(1));
  EXPECT_EQ(
      absl::Floor(client().GetStatus()->checkpoint_age.value_or(absl::Hours(1)), absl::Seconds(1)),
      absl::Minutes(1));
  Restart({.checkpoint_interval = absl::Milliseconds(10)});
  server_->Put(Rows(0, 1));
  clock_.Advance(absl::Minutes(1));
  EXPECT_TRUE(
      Eventually([&] { return client().GetStatus()->checkpoint_age == absl::ZeroDuration(); }));
  EXPECT_EQ(Files().size(), 3);
  EXPECT_ERROR(TestServer(GetParam()).client().Checkpoint(), kCheckpointFailed, "no --data-dir");
}

}  // namespace
}  // namespace tdserve
