#pragma once

#include <array>

#include "share/clock.h"

// Every time constant of the scheduler, with its reason.
namespace sluice::share::timing {

// Classes of work, and gates. A gate costs a GPU-bound job about 7 us.
constexpr Nanos kNarrowLimit = 100us;    // Short enough to hide beside a server's kernel.
constexpr Nanos kBriefLimit = 1ms;       // Also what untimed work is taken to last.
constexpr Nanos kGateInterval = 150us;   // Costs a job 5%, and a request half of it on average.
constexpr Nanos kTrailingWork = 15us;    // May pass a full interval: a gate would cost more.
constexpr Nanos kSmallNode = 5us;        // A graph's copy or fill, which is never timed.
constexpr Nanos kShortestWave = 1500ns;  // Of blocks that only load and store.
constexpr Nanos kLongestHold = 10ms;     // A thread that is held on the host may own the GIL.
constexpr Nanos kHoldPoll = 10us;        // As prompt as a gate on the GPU.
// Intervals beside a server with long requests. Few, since a job plans its slices anew for each.
constexpr std::array<Nanos, 2> kPreemptionBudgets{250us, 500us};

// Turns and shares.
constexpr Nanos kTurn = 20ms;          // Between equals: long beside most kernels.
constexpr Nanos kBacklogAge = 4ms;     // A queue this old is waiting for the GPU.
constexpr Nanos kShareTurn = 10ms;     // The least that a minimum share opens the gates for.
constexpr Nanos kStarvedAfter = 1s;    // A server that is busy for this long may never pause.
constexpr Nanos kStartUpCalm = 100ms;  // Running for this long with nothing new ends a start-up.
constexpr Nanos kLongestStartUp = 5s;  // Of running, for a job whose shapes never repeat.
constexpr Nanos kDutyPeriod = 100ms;   // Long beside a kernel, and short beside what people watch.

// When a client counts as idle: the waits to choose from, and what it costs to have let go just
// before the next launch, which puts a job's kernel in the middle of a reply.
constexpr std::array<Nanos, 11> kIdleTimeouts{30us,  50us,  80us,   130us, 200us, 320us,
                                              500us, 800us, 1300us, 2ms,   3200us};
constexpr Nanos kCostOfLettingGo = 700us;
constexpr Nanos kShortestRest = 200us;  // A shorter pause lies between two calls of one step.
constexpr Nanos kLongestRest = 200ms;   // So that a quiet hour doesn't decide the next busy one.

// Feedback on a server's slowdown.
constexpr Nanos kFeedbackWindow = 40ms;        // Of busy time: several requests, or tokens.
constexpr Nanos kLaunchLatency = 15us;         // Not in a measured duration, yet no delay.
constexpr Nanos kBiasMemory = 100ms;           // Of busy time: early durations are soon corrected.
constexpr Nanos kUnmeasurableStretch = 250ms;  // A queue that never empties shows no delay.
constexpr Nanos kShortestBackoff = 100ms;      // Before a level that was taken back is tried again.
constexpr Nanos kLongestBackoff = 60s;         // Each wrong try shows in the tail.
constexpr Nanos kLongWait = 5ms;               // Longer than most hiccups of a host.
constexpr Nanos kWariness = 30s;               // A client that has had long work may have more.
constexpr Nanos kBoundMemory = 1ms;  // Of recent work, to call it compute- or memory-bound.

// Polling. A query takes the driver's lock, which slows a thread that is still launching.
constexpr Nanos kMarkerInterval = 2ms;     // Of work between two marker events.
constexpr Nanos kLeastWeight = 15us;       // So that tiny and untimed operations bring markers too.
constexpr Nanos kLaunchPause = 100us;      // The program has probably stopped launching.
constexpr Nanos kLongLaunchPause = 400us;  // Eager PyTorch seldom pauses for this long.
constexpr Nanos kAttentivePoll = 25us;     // While a held job waits for our end.
constexpr Nanos kRelaxedPoll = 1ms;        // A twentieth of a turn.
constexpr Nanos kUnhurriedPoll = 4ms;      // While nobody waits for us.
constexpr Nanos kIdlePoll = 10ms;          // Only to keep `sluice top` current.
constexpr Nanos kShortestSleep = 60us;     // A shorter one overshoots by as much again, so we spin.
constexpr Nanos kShortestWait = 30us;      // A quicker synchronise found the work long finished.

// Sampling, by a client that is alone.
constexpr Nanos kLongestCalm = 2s;        // Single samples may always fall on one point of a step.
constexpr Nanos kPriceOfASample = 300us;  // Of running time. A sample takes a hundredth of that.
constexpr Nanos kSampleAllowance = 30s;   // What may be spent at once.

// Liveness. Together these keep the promise that the others go on within 100 ms.
constexpr Nanos kHeartbeat = 5ms;
constexpr Nanos kStaleAfter = 50ms;  // With no heartbeat, a client is killed or stopped.
constexpr Nanos kGoneAfter = 1s;  // It may only have stalled, and ungated work can't be held later.
constexpr Nanos kClockSkew = 1s;  // A heartbeat further in the future is damage.
constexpr Nanos kStallAfter = 50ms;    // With no progress, it may be waiting for a held client,
constexpr Nanos kStallOpening = 20ms;  // so it lets go for this much of each such span.
constexpr Nanos kBlockedAfter = 2ms;   // Longer than an allocation that waits for nobody.
constexpr Nanos kDormantAfter = 2s;    // A server's front end, or a job that waits for its user.
constexpr Nanos kTableCheck = 100ms;   // Between looks for a deleted table, or for a free place.
constexpr Nanos kThreadGrace = 2s;     // A server may be a thread client anew for each request.

// Ranks that meet before a collective.
constexpr Nanos kMeetingPoll = 100us;  // About what a collective of a few megabytes takes.
constexpr Nanos kRankPatience = 1s;    // A rank that stalls for longer may be waiting for us.

// Signals and the end of a process.
constexpr Nanos kTimeToReact = 2s;        // Of open gates, for a job to reach its own handler.
constexpr Nanos kLongestDrain = 30s;      // As long as Kubernetes and Slurm wait before they kill.
constexpr Nanos kSignalDelivery = 100ms;  // A process that outlives its signal was to ignore it.
constexpr Nanos kRetryPause = 1ms;        // Between tries of a lock, or looks at a drain.

// Swapping.
constexpr Nanos kSwapBacklog = 20ms;      // Of a job's queue, which must drain before it can leave.
constexpr Nanos kLongestSwapDrain = 5s;   // A longer capture or kernel refuses the swap,
constexpr Nanos kSwapRefusal = 4s;        // and the next client in line is asked meanwhile.
constexpr Nanos kSwapGrace = 3s;          // The memory of a process that has ended comes back late.
constexpr Nanos kSwapPatience = 10s;      // With no sign that memory is moving.
constexpr Nanos kLongWaitForMemory = 2s;  // Worth a warning, and a fresh try.
constexpr Nanos kStoreLinger =
    30s;  // Of spare pinned memory: a job that frees will allocate again.
constexpr Nanos kMemorySurvey = 100ms;    // Between looks at pools and at the host's memory.
constexpr Nanos kTimePerGibibyte = 50ms;  // Out and in again. Room must last that long to be taken.

// Files and housekeeping.
constexpr Nanos kFileLockWait = 1s;     // Its holder may be a stopped process.
constexpr Nanos kTracePeriod = 200ms;   // What a killed client loses of its trace.
constexpr Nanos kSavePeriod = 10s;      // Of a profile: a server seldom exits normally.
constexpr Nanos kPartitionLinger = 1s;  // While a partition exists, a server's kernels start later.
constexpr Nanos kCodeScanWarm = 1s;     // A program keeps reaching new code while it warms up,
constexpr Nanos kCodeScanSettled = 10s;  // and seldom afterwards.
constexpr Nanos kDaemonStart = 30s;      // MPS's daemon starts, and quits, under a lock.
constexpr Nanos kDaemonCheck = 100ms;    // Between looks for its last user.

}  // namespace sluice::share::timing
