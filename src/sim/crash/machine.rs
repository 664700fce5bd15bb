//! One life of a broker: its shards, and the workers that carry out their disk requests late and in any order.
//!
//! In a third of the lives, changes to the catalog take effect late too, as they do when servers must agree on them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::followers::Followers;
use super::stats::{CrashPoint, Stats, event};
use crate::base::ids::ShardId;
use crate::config::{Access, Config, JetStream, SyncInterval};
use crate::jetstream::{Capacity, DiskUser, Opened};
use crate::protocol::ServerInfo;
use crate::rings::RingLimits;
use crate::shard::Shared;
use crate::sim::World;
use crate::sim::disk::{Image, SimDisk};
use crate::store::{Completion, Request};

/// The time of day at the start of a run.
const SINCE_UNIX_EPOCH: Duration = Duration::from_secs(1_800_000_000);
/// No request of the store's takes many more operations.
const OPERATIONS_PER_JOB: u32 = 12;

enum Stage {
    Requested(Request),
    Completed(Completion),
}

struct Task {
    due: Instant,
    shard: ShardId,
    user: DiskUser,
    stage: Stage,
}

pub struct Machine {
    pub world: World,
    pub disk: SimDisk,
    /// How likely a crash is to strike within an append, and within any other work that writes.
    pub crash_chances: (f32, f32),
    /// What it was doing when a crash struck within a request.
    pub crash_point: Option<CrashPoint>,
    /// `None` in a quarter of the lives, whose streams record no effects, as on a server that is alone.
    followers: Option<Arc<Followers>>,
    /// What the world's clock showed at the start of the run.
    origin: Instant,
    shards: usize,
    tasks: Vec<Task>,
    /// When the oldest change that waits in the catalog takes effect.
    agreement_at: Option<Instant>,
    late_catalog_changes: usize,
    overtaking_writes: usize,
    delay_us_max: u64,
    rng: Rng,
}

/// Opens the store, and sometimes crashes or fails within about that many `operations`. Returns the disk after that.
pub fn recover(disk: &SimDisk, operations: u32, rng: &mut Rng, stats: &mut Stats) -> Result<Opened, Image> {
    match rng.u8(..100) {
        0..22 => disk.device().crash_in = Some(rng.u32(..operations)),
        22..24 => disk.device().failure_in = Some(rng.u32(..operations)),
        24 => disk.device().read_failure_percent = 30,
        _ => {}
    }
    let opened = Opened::read(disk, 1);
    let mut device = disk.device();
    // An operator restarts a broker that could not open everything, and it must have done no harm.
    if device.failures > 0 {
        stats.count("recoveries with a failed read, write or sync", 1);
        device.crash();
    }
    if let Some(crashed) = device.crashed.take() {
        stats.count_crash(CrashPoint::Recovery);
        return Err(crashed);
    }
    device.crash_in = None;
    device.failure_in = None;
    device.read_failure_percent = 0;
    let opened = opened.unwrap_or_else(|error| panic!("the store cannot be opened: {error}"));
    assert_eq!(opened.offline_causes(), [""; 0]);
    Ok(opened)
}

impl Machine {
    pub fn start(
        disk: SimDisk,
        mut opened: Opened,
        access: Access,
        sync_interval: Option<Duration>,
        now: Duration,
        mut rng: Rng,
    ) -> Self {
        let seed = rng.get_seed();
        let followers = (!seed.is_multiple_of(4)).then(|| Arc::new(Followers::new(&disk, seed)));
        opened.effect_observer = followers.clone().map(|followers| followers as _);
        let settings = JetStream {
            sync_interval: sync_interval.map_or(SyncInterval::Always, SyncInterval::Every),
            cache_size: [1, 20 << 10, 300 << 10, 64 << 20][rng.usize(..4)],
            ..JetStream::default()
        };
        let mut config = Config { jetstream: Some(settings), access, ..Config::default() };
        config.limits.ping_interval = super::EPOCH * 100_000;
        let rings = RingLimits {
            batches_max: rng.usize(1..4),
            bytes_max: rng.usize(1..20_000),
            batch_bytes_max: rng.usize(1..4000),
        };
        let (shards, capacity) = (rng.usize(1..=4), Capacity { memory_bytes: 1 << 40, file_bytes: 1 << 40 });
        let shared = Shared::with_streams(
            (&config, ServerInfo::default(), Default::default()),
            shards,
            rings,
            Some((opened, capacity)),
        );
        if seed.is_multiple_of(3) {
            shared.jetstream.get().unwrap().await_catalog_agreement();
        }
        let origin = Instant::now();
        let mut world = World::around(rng.u64(..), shards, &shared, origin + now);
        for id in ShardId::all(shards) {
            world.shard(id).handle_wall_clock(origin + now, SINCE_UNIX_EPOCH + now);
            world.shard(id).open_streams();
        }
        let delay_us_max = [0, 100, 2000, 15_000][rng.usize(..4)];
        Self {
            world,
            disk,
            crash_chances: (0.0, 0.0),
            crash_point: None,
            followers,
            origin,
            shards,
            tasks: Vec::new(),
            agreement_at: None,
            late_catalog_changes: 0,
            overtaking_writes: 0,
            delay_us_max,
            rng,
        }
    }

    pub fn now(&self) -> Duration {
        self.world.now - self.origin
    }

    pub fn set_time(&mut self, now: Duration) {
        self.world.now = self.origin + now;
    }

    pub fn count_events(&self, stats: &mut Stats) {
        stats.count(event::LATE_CATALOG_CHANGE, self.late_catalog_changes);
        stats.count(event::OVERLAP, self.overtaking_writes);
        if let Some(followers) = &self.followers {
            followers.count_checks(stats);
        }
    }

    pub fn is_disk_idle(&self) -> bool {
        self.tasks.is_empty() && self.agreement_at.is_none()
    }

    /// When a shard or a worker next has something to do.
    pub fn next_event(&self) -> Option<Duration> {
        self.next_task().into_iter().chain(self.world.deadline()).min().map(|at| at - self.origin)
    }

    fn next_task(&self) -> Option<Instant> {
        self.tasks.iter().map(|task| task.due).chain(self.agreement_at).min()
    }

    /// Lets a shard, a worker or the catalog take one step. Returns false if none can until time passes.
    pub fn step(&mut self) -> bool {
        self.rng.u8(..3) == 0 && self.step_worker() || self.step_catalog() || self.step_shard() || self.step_worker()
    }

    fn step_catalog(&mut self) -> bool {
        let (service, now) = (self.world.shared.jetstream.get().unwrap(), self.world.now);
        if service.pending_catalog_changes() == 0 {
            return false;
        }
        let is_due = *self.agreement_at.get_or_insert_with(|| now + Duration::from_micros(self.rng.u64(..3000))) <= now;
        if is_due {
            self.agreement_at = None;
            self.late_catalog_changes += 1;
            service.apply_catalog_change();
        }
        is_due
    }

    fn step_shard(&mut self) -> bool {
        let has_stepped = self.world.step();
        for shard in ShardId::all(self.shards) {
            while let Some((user, request)) = self.world.shard(shard).poll_disk() {
                self.schedule(shard, user, Stage::Requested(request));
            }
        }
        has_stepped
    }

    fn schedule(&mut self, shard: ShardId, user: DiskUser, stage: Stage) {
        // A chore has a thread of its own, and much can happen while it waits.
        let slowness = if matches!(stage, Stage::Requested(Request::BackgroundJob(_))) { 4 } else { 1 };
        let delay_us = if self.rng.bool() { 0 } else { self.rng.u64(..=self.delay_us_max * slowness) };
        self.tasks.push(Task { due: self.world.now + Duration::from_micros(delay_us), shard, user, stage });
    }

    fn step_worker(&mut self) -> bool {
        let (now, len) = (self.world.now, self.tasks.len());
        let start = self.rng.usize(..len.max(1));
        let Some(index) = (start..start + len).map(|it| it % len).find(|&it| self.tasks[it].due <= now) else {
            return false;
        };
        let Task { shard, user, stage, .. } = self.tasks.swap_remove(index);
        match stage {
            Stage::Requested(request) => {
                self.run(request).into_iter().for_each(|it| self.schedule(shard, user, Stage::Completed(it)));
            }
            Stage::Completed(completion) => {
                self.world.wake(shard);
                self.world.shard(shard).handle_disk(now, user, completion);
            }
        }
        true
    }

    fn run(&mut self, request: Request) -> Option<Completion> {
        let (usual, chance, operations) = match &request {
            Request::Append(append) if append.offset == 32 && append.file.segment.number > 1 => {
                (CrashPoint::RollOver, self.crash_chances.1, 3)
            }
            Request::Append(_) => (CrashPoint::Append, self.crash_chances.0, 3),
            Request::Journal(write) => {
                let is_earlier = |task: &Task| matches!(&task.stage, Stage::Requested(Request::Journal(it)) if it.id == write.id && it.number < write.number);
                self.overtaking_writes += usize::from(self.tasks.iter().any(is_earlier));
                (CrashPoint::Journal, self.crash_chances.0, 3)
            }
            Request::BackgroundJob(_) => (CrashPoint::Erasure, self.crash_chances.1, OPERATIONS_PER_JOB / 2),
            _ => (CrashPoint::Other, self.crash_chances.1, OPERATIONS_PER_JOB),
        };
        let had_crashed = {
            let mut device = self.disk.device();
            (device.activity, device.crash_in) = (None, (self.rng.f32() < chance).then(|| self.rng.u32(..operations)));
            device.crashed.is_some()
        };
        let completion = request.run(&self.disk);
        let device = self.disk.device();
        if !had_crashed && device.crashed.is_some() {
            self.crash_point = Some(device.activity.map_or(usual, CrashPoint::from));
        }
        completion
    }

    /// Stops as the real driver does, once no client has a request in flight.
    pub fn shut_down(&mut self) {
        for id in ShardId::all(self.shards) {
            self.world.wake(id);
            self.world.shard(id).stop_reading();
        }
        self.finish();
        for id in ShardId::all(self.shards) {
            let now = self.world.now;
            self.world.wake(id);
            self.world.shard(id).close_all(now);
        }
        self.finish();
        assert!(ShardId::all(self.shards).all(|id| self.world.shard(id).has_stopped()), "a shard never stopped");
    }

    fn finish(&mut self) {
        for _ in 0..super::STEPS_AT_ONCE_MAX {
            if !self.step() {
                let Some(due) = self.next_task() else { return };
                self.world.now = due;
            }
        }
        panic!("the shards never went to sleep");
    }
}
