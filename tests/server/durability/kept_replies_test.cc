#include "server/durability/kept_replies.h"

#include "proto/rpc/transport.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

using ::testing::ElementsAre;

class KeptRepliesTest : public ::testing::Test {
 protected:
  void Add(std::string_view request_id, uint64_t call_number) {
    KeptReplies::Reply reply;
    reply.set_request_id(request_id);
    reply.mutable_caller()->set_call_number(call_number);
    replies_.Add(reply);
  }

  std::vector<std::string> Kept(absl::Duration after = {}) {
    std::vector<std::string> kept;
    const v1::KeptReplies all = replies_.List(absl::UnixEpoch() + after);
    for (const KeptReplies::Reply& reply : all.replies())
      kept.push_back(absl::StrCat(reply.request_id(), "#", reply.caller().call_number()));
    return kept;
  }

  KeptReplies replies_;
};

TEST_F(KeptRepliesTest, OnlyTheLastRoundOfACallerIsKeptInWhateverOrderTheyCome) {
  Add("a.0", 1000);
  Add("b.3", 2003);
  Add("a.1", 1001);
  Add("b.0", 2000);
  EXPECT_THAT(Kept(), ElementsAre("b.0#2000", "b.3#2003"));
  Add("c", 2004);
  EXPECT_THAT(Kept(), ElementsAre("c#2004"));
}

TEST_F(KeptRepliesTest, OfAnExpiredRoundOnlyTheLastNumberStays) {
  Add("a.0", 1000);
  Add("a.1", 1001);
  EXPECT_THAT(Kept(kOutcomeWindow), ElementsAre("#1001"));
}

TEST_F(KeptRepliesTest, AnIdThatGivesNoPositionInARoundStandsAlone) {
  EXPECT_EQ(KeptReplies::StartOfRound("a.b.999", 5000), 4001);
  for (const char* id : {"", "7", "a.", "a.b", "a.-1", "a.1000", "a.99999999999999999999999"})
    EXPECT_EQ(KeptReplies::StartOfRound(id, 5000), 5000) << id;
  EXPECT_EQ(KeptReplies::StartOfRound("a.6", 5), 5);
}

}  // namespace
}  // namespace tdserve
