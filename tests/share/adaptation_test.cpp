// What a client learns while it runs: its linger, its latitude and its durations.

#include <gtest/gtest.h>

#include <random>

#include "share/activity.h"
#include "share/profile.h"

namespace sluice::share {
namespace {

TEST(Linger, BridgesTheGapsBetweenTokensButNotBetweenRequests) {
  Linger tokens;
  for (int i = 1; i <= 500; ++i) tokens.observe(i % 17 ? 180us : 200ms);
  EXPECT_EQ(tokens.duration(), 200us);

  Linger requests;
  std::mt19937 random(0);
  std::exponential_distribution<double> gap(1);
  for (int i = 0; i < 2000; ++i) requests.observe(scaled(3500us, gap(random)));
  EXPECT_LE(requests.duration(), 80us);
}

constexpr Stretch kLaunchBound{.length = 10ms, .work = 2ms, .tail = 30us, .delay = 0us};
constexpr Stretch kGpuBound{.length = 10ms, .work = 10ms, .tail = 10ms, .delay = 0us};

Latitude after(Feedback& feedback, const Stretch& stretch, int count, Nanos time) {
  for (int i = 0; i < count; ++i) feedback.observe(stretch, time);
  return feedback.latitude();
}

TEST(Feedback, WidensFullyOnlyForALaunchBoundClient) {
  Feedback eager(0.05), graph(0.05), strict(0), tolerant(0.6);
  EXPECT_EQ(after(eager, kLaunchBound, 50, 1s), Latitude::kAll);
  EXPECT_EQ(after(graph, kGpuBound, 50, 1s), Latitude::kComplementary);
  EXPECT_EQ(after(strict, kLaunchBound, 50, 1s), Latitude::kNone);
  EXPECT_EQ(after(tolerant, kGpuBound, 50, 1s), Latitude::kBrief);
  eager.expect(3ms);
  EXPECT_EQ(eager.latitude(), Latitude::kComplementary);
}

TEST(Feedback, NarrowsAtOnceAndWaitsBeforeTryingAgain) {
  Feedback feedback(0.05);
  after(feedback, kLaunchBound, 48, 1s);
  const Stretch slowed{.length = 15ms, .work = 2ms, .tail = 5ms, .delay = 5ms};
  EXPECT_EQ(after(feedback, slowed, 1, 1s), Latitude::kBrief);
  EXPECT_DOUBLE_EQ(feedback.slowdown(), 0.5);
  EXPECT_EQ(after(feedback, kLaunchBound, 50, 1s), Latitude::kBrief);
  EXPECT_EQ(after(feedback, kLaunchBound, 50, 2s), Latitude::kAll);
}

TEST(Activity, IsBusyFromALaunchUntilItHasDrainedAndLingered) {
  Activity activity(0.05);
  EXPECT_TRUE(activity.begin(1s));
  activity.issue(1s, 1ms);
  EXPECT_FALSE(activity.expire(2s));
  activity.retire(1, 1ms, 2s, 2s);
  EXPECT_FALSE(activity.expire(2s + 10us));
  EXPECT_TRUE(activity.expire(2s + 1ms));
  EXPECT_NEAR(seconds(activity.busy_total(5s)), 1, 0.001);
}

TEST(Profile, IgnoresDisturbedTimingsYetFollowsAChange) {
  Profile profile;
  for (const Nanos timing : {900us, 50us, 2000us}) profile.learn(timing);
  EXPECT_EQ(profile.demand.duration, 50us);
  for (int i = 0; i < 4; ++i) profile.learn(80us);
  EXPECT_EQ(profile.demand.duration, 80us);
}

}  // namespace
}  // namespace sluice::share
