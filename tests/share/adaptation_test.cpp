// What a client learns while it runs: its idle timeout, its overlap level and its durations.

#include <gtest/gtest.h>

#include <random>

#include "share/policy/activity.h"
#include "share/profile/catalog.h"
#include "share/profile/sampler.h"

namespace sluice::share {
namespace {

TEST(IdleTimeout, BridgesTheGapsBetweenTokensButNotBetweenRequests) {
  IdleTimeout tokens;
  for (int i = 1; i <= 500; ++i) tokens.observe(i % 17 ? 180us : 200ms);
  EXPECT_EQ(tokens.duration(), 200us);

  IdleTimeout requests;
  std::mt19937 random(0);
  std::exponential_distribution<double> gap(1);
  for (int i = 0; i < 2000; ++i) requests.observe(scaled(3500us, gap(random)));
  EXPECT_LE(requests.duration(), 80us);
}

TEST(IdleTimeout, BridgesSlowSamplingUnlessTheJobWouldHaveLittleElse) {
  const auto chosen = [](Nanos between_replies) {
    IdleTimeout timeout;
    for (int token = 1; token <= 500; ++token) {
      for (int copy = 0; copy < 4; ++copy) timeout.observe(20us);
      timeout.observe(token % 17 ? 900us : between_replies);
    }
    return timeout.duration();
  };
  EXPECT_EQ(chosen(130ms), 1300us);
  EXPECT_EQ(chosen(5ms), 30us);
}

TEST(IdleTimeout, SeldomWaitsForRandomRequestsAtAnyRate) {
  std::mt19937 random(0);
  std::exponential_distribution<double> gap(1);
  for (const Nanos mean : {Nanos(1200us), Nanos(3ms), Nanos(20ms), Nanos(1s)}) {
    IdleTimeout timeout;
    Nanos idle{}, kept{};
    for (int request = 0; request < 5000; ++request) {
      const Nanos pause = scaled(mean, gap(random));
      idle += pause;
      kept += std::min(pause, timeout.duration());
      timeout.observe(pause);
    }
    EXPECT_LT(kept, idle / 25) << mean.count();
  }
}

constexpr Stretch kLaunchBound{.length = 10ms, .work = 2ms, .tail = 30us, .delay = 0us};
constexpr Stretch kGpuBound{.length = 10ms, .work = 10ms, .tail = 10ms, .delay = 0us};

OverlapLevel after(Feedback& feedback, const Stretch& stretch, int count, Nanos time) {
  for (int i = 0; i < count; ++i) feedback.observe(stretch, time);
  return feedback.level();
}

TEST(Feedback, WidensFullyOnlyForALaunchBoundClient) {
  Feedback eager(0.05), graph(0.05), strict(0), tolerant(0.6);
  EXPECT_EQ(after(eager, kLaunchBound, 50, 1s), OverlapLevel::kAll);
  EXPECT_EQ(after(graph, kGpuBound, 50, 1s), OverlapLevel::kComplementary);
  EXPECT_EQ(after(strict, kLaunchBound, 50, 1s), OverlapLevel::kNone);
  EXPECT_EQ(after(tolerant, kGpuBound, 50, 1s), OverlapLevel::kBrief);
  eager.expect(3ms, 1s);
  EXPECT_EQ(eager.level(), OverlapLevel::kComplementary);
}

TEST(Feedback, NarrowsAtOnceAndWaitsBeforeTryingAgain) {
  Feedback feedback(0.05);
  after(feedback, kLaunchBound, 48, 1s);
  const Stretch slowed{.length = 15ms, .work = 2ms, .tail = 5ms, .delay = 5ms};
  EXPECT_EQ(after(feedback, slowed, 1, 1s), OverlapLevel::kBrief);
  EXPECT_DOUBLE_EQ(feedback.slowdown(), 0.5);
  EXPECT_EQ(after(feedback, kLaunchBound, 50, 1s), OverlapLevel::kBrief);
  EXPECT_EQ(after(feedback, kLaunchBound, 50, 2s), OverlapLevel::kAll);
}

TEST(Feedback, FollowsAClientThatBecomesLaunchBound) {
  Feedback feedback(0.05);
  const Stretch slowed{.length = 15ms, .work = 10ms, .tail = 15ms, .delay = 5ms};
  Nanos time{};
  for (int attempt = 0; attempt < 12; ++attempt) {
    time += 100s;
    ASSERT_EQ(after(feedback, kGpuBound, 4, time), OverlapLevel::kComplementary);
    ASSERT_EQ(after(feedback, slowed, 1, time), OverlapLevel::kNone);
  }
  EXPECT_EQ(after(feedback, kGpuBound, 48, time + 30s), OverlapLevel::kNone);
  EXPECT_EQ(after(feedback, kLaunchBound, 8, time + 30s), OverlapLevel::kAll);
}

TEST(Feedback, DoesWithoutPredictionsOnlyForAClientThatHasLongBeenLaunchBound) {
  Feedback eager(0.05), tolerant(10);
  ASSERT_EQ(after(tolerant, kGpuBound, 48, 1s), OverlapLevel::kAll);
  EXPECT_TRUE(tolerant.needs_predictions(1s));
  after(eager, kLaunchBound, 48, 1s);
  EXPECT_FALSE(eager.needs_predictions(1s));

  eager.expect(3ms, 1s);
  ASSERT_EQ(after(eager, kLaunchBound, 48, 2s), OverlapLevel::kAll);
  EXPECT_TRUE(eager.needs_predictions(2s));
  EXPECT_FALSE(eager.needs_predictions(60s));

  after(eager, {.length = 15ms, .work = 0ms, .tail = 9ms, .delay = 9ms}, 1, 60s);
  ASSERT_EQ(after(eager, kLaunchBound, 48, 61s), OverlapLevel::kAll);
  EXPECT_TRUE(eager.needs_predictions(61s));
}

TEST(Activity, TakesOnlyTheWaitAfterUnrecordedLaunchesForADelay) {
  Activity activity(0.05);
  activity.begin(1s);
  activity.issue(1s, 10us);
  activity.coast(1s + 50ms);
  activity.retire(1, 10us, 1s + 51ms, 1s + 51ms);
  EXPECT_NEAR(activity.feedback().slowdown(), 0.02, 0.001);
}

TEST(Activity, MeasuresADelayFromWhatReferenceWorkTook) {
  const auto slowdown = [](bool has_reference, Nanos predicted, Nanos undisturbed) {
    Activity activity(0.05);
    Nanos time = 1s;
    for (int request = 0; request < 400; ++request, time += 5ms) {
      const bool is_early = request < 200;
      const Nanos end = time + (is_early ? undisturbed : 1100us + request % 2 * 200us);
      activity.begin(time);
      activity.set_reference(has_reference && is_early);
      activity.issue(time, predicted - timing::kLaunchLatency);
      activity.retire(1, activity.in_flight(), end, end);
    }
    return activity.feedback().slowdown();
  };
  EXPECT_NEAR(slowdown(true, 1200us, 1ms), 0.2, 0.01);
  EXPECT_LT(slowdown(false, 1200us, 1ms), 0.05);
  EXPECT_NEAR(slowdown(true, 1ms, 1200us), 0.2, 0.01);  // Lateness is never taken for the norm.
}

TEST(Activity, IsBusyFromALaunchUntilItHasDrainedAndTimedOut) {
  Activity activity(0.05);
  EXPECT_TRUE(activity.begin(1s));
  activity.issue(1s, 1ms);
  EXPECT_FALSE(activity.expire(2s));
  activity.retire(1, 1ms, 2s, 2s);
  EXPECT_FALSE(activity.expire(2s + 10us));
  EXPECT_TRUE(activity.expire(2s + 1ms));
  EXPECT_NEAR(seconds(activity.busy_total(5s)), 1, 0.001);
}

Nanos budget_after(PreemptionBudget& budget, std::initializer_list<Nanos> bursts) {
  for (const Nanos burst : bursts) budget.observe(burst);
  return budget.duration();
}

TEST(PreemptionBudget, FollowsTheTypicalBurst) {
  PreemptionBudget budget(0.05), strict(0);
  EXPECT_EQ(budget_after(budget, {1ms, 1ms, 5s, 1ms, 1ms}), 0us);
  EXPECT_EQ(budget_after(budget, {50ms, 50ms, 3ms, 50ms}), 500us);
  EXPECT_EQ(budget_after(budget, {25ms, 25ms, 25ms}), 250us);
  EXPECT_EQ(budget_after(strict, {5s, 5s, 5s}), 0us);
}

// Of a million operations, one each 10 us. A satisfied client looks at one in a hundred.
int looks_at(int operations_between_news) {
  ProfileSampler sampler;
  int looks = 0;
  for (int i = 0; i < 1'000'000; ++i) {
    if (sampler.is_satisfied() && i % 100 != 0) continue;
    sampler.observe(i % operations_between_news != 0, i * 10us);
    ++looks;
  }
  return looks;
}

TEST(ProfileSampler, LooksCloselyAfterNewsButNotForEver) {
  EXPECT_NEAR(looks_at(1'000'000), 10'000 + 5 * 4'096, 500);
  EXPECT_NEAR(looks_at(100'000), 10'000 + 40'960, 1000);
  EXPECT_NEAR(looks_at(1), 135'000, 5000);
}

TEST(Catalog, TakesAKernelForTheLongestCallThatStartsWithIt) {
  const SavedKernels none;
  Catalog catalog(none, 16);
  const auto add = [&](uint64_t key, const std::string& call, const char* kernel) -> Profile& {
    Profile profile;
    profile.id = call + kernel;
    profile.first_launch_at = call.size();
    return catalog.add(key, profile);
  };
  catalog.learn(add(1, "small: ", "gemm"), 10us);
  catalog.learn(add(2, "large: ", "gemm"), 90us);
  catalog.learn(add(3, "other: ", "conv"), 500us);
  EXPECT_EQ(catalog.worst_demand(add(4, "", "gemm")).duration, 90us);
  EXPECT_EQ(catalog.worst_demand(add(5, "", "scale")).duration, 0us);

  for (const uint64_t key : {4, 5}) catalog.find(key)->longest_captured = 300us;
  EXPECT_EQ(catalog.worst_demand(*catalog.find(4)).duration, 300us);
  EXPECT_EQ(catalog.worst_demand(*catalog.find(5)).duration, 0us);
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
