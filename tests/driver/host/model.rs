//! A seeded random run of mixed calls on two controllers, checked against what they should leave.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::csi::*;
use crate::support::*;

/// What a volume or snapshot must hold.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Expected {
    size: i64,
    first_byte: u8,
}

struct Run {
    lab: Lab,
    controllers: [Driver; 2],
    random: u64,
    /// How many more calls are paused past their locks, which takes long.
    pauses_left: usize,
    /// It is paused, and wakes when this many more steps have used the names again.
    sleeper: Option<(Driver, usize)>,
    volumes: BTreeMap<usize, (String, Expected)>,
    snapshots: BTreeMap<usize, (String, Expected)>,
}

impl Run {
    fn below(&mut self, limit: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) as usize % limit
    }

    /// Sends it once, to both controllers at once, or first from a caller that leaves.
    fn send<C: Call<Response: Debug + PartialEq + Send> + Clone + Send + Sync>(&mut self, request: C) -> C::Response {
        let (manner, first, patience) =
            (self.below(3), self.below(2), Duration::from_millis(1 + self.below(60) as u64));
        if self.below(6) == 0 && self.sleeper.is_none() && self.pauses_left > 0 {
            self.pause_in(request.clone(), patience);
        }
        let until_done = |index: usize| retry(|| self.controllers[index].call(request.clone()));
        match manner {
            0 => return until_done(first),
            1 => self.controllers[first].call_and_leave(patience, request.clone()),
            _ => {}
        }
        let mut answers = in_parallel(2, until_done);
        assert_eq!(answers[0], answers[1]);
        answers.remove(0)
    }

    /// Gives the call to a third controller, and stops that at a random moment.
    fn pause_in(&mut self, request: impl Call + Send, after: Duration) {
        let sleeper = self.lab.driver();
        sleeper.call(ListVolumesRequest::default()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop(sleeper.call_within(Duration::from_secs(1), request)));
            std::thread::sleep(after);
            sleeper.signal(Signal::STOP);
        });
        (self.sleeper, self.pauses_left) = (Some((sleeper, 1 + self.below(8))), self.pauses_left - 1);
    }

    fn wake(&mut self) {
        self.sleeper.take().into_iter().for_each(|(sleeper, _)| sleeper.wake_and_finish());
        self.volumes.values().for_each(|(id, expected)| assert_eq!(self.lab.first_byte(id), expected.first_byte));
    }

    /// Names are few, so that they are used again.
    fn step(&mut self) {
        let (action, name, other) = (self.below(8), self.below(6), self.below(6));
        let (volume, snapshot) = (self.volumes.get(&name).cloned(), self.snapshots.get(&other).cloned());
        println!("action {action} on volume {name} and number {other}");
        match (action, volume, snapshot) {
            (0..=2, None, Some(source)) => self.create(name, Some(source)),
            (3..=5, None, _) => self.create(name, self.volumes.get(&other).cloned()),
            (_, None, _) => self.create(name, None),
            (0 | 1, Some((volume_id, _)), _) => {
                self.send(DeleteVolumeRequest { volume_id, ..Default::default() });
                self.volumes.remove(&name);
            }
            (2, Some((volume_id, expected)), _) => {
                let size = expected.size + MIB;
                self.send(ControllerExpandVolumeRequest {
                    volume_id: volume_id.clone(),
                    capacity_range: range(size, 0),
                    ..Default::default()
                });
                self.volumes.insert(name, (volume_id, Expected { size, ..expected }));
            }
            (3 | 4, Some((id, expected)), _) => {
                let first_byte = 1 + self.below(255) as u8;
                self.lab.mark(&id, first_byte);
                self.volumes.insert(name, (id, Expected { first_byte, ..expected }));
            }
            (_, Some((id, expected)), None) => {
                let made = self.send(snapshot_request(&other.to_string(), &id)).snapshot.unwrap();
                assert_eq!(made.size_bytes, expected.size);
                self.snapshots.insert(other, (made.snapshot_id, expected));
            }
            (_, Some(_), Some((snapshot_id, _))) => {
                self.send(DeleteSnapshotRequest { snapshot_id, ..Default::default() });
                self.snapshots.remove(&other);
            }
        }
    }

    fn create(&mut self, name: usize, source: Option<(String, Expected)>) {
        let (request, expected) = match source {
            Some((id, expected)) => (self.lab.copy_request(&name.to_string(), expected.size, &id), expected),
            None => (self.lab.request(&name.to_string(), MIB, &[]), Expected { size: MIB, first_byte: 0 }),
        };
        let volume = self.send(request).volume.unwrap();
        assert_eq!(
            Expected { size: volume.capacity_bytes, first_byte: self.lab.first_byte(&volume.volume_id) },
            expected
        );
        self.volumes.insert(name, (volume.volume_id, expected));
    }

    fn check(&self) {
        let volumes = self.controllers[0]
            .call(ListVolumesRequest::default())
            .unwrap()
            .entries
            .into_iter()
            .filter_map(|entry| entry.volume);
        let snapshots = self.controllers[1]
            .call(ListSnapshotsRequest::default())
            .unwrap()
            .entries
            .into_iter()
            .filter_map(|entry| entry.snapshot);
        let listed: BTreeSet<_> = volumes
            .map(|it| (it.volume_id, it.capacity_bytes))
            .chain(snapshots.map(|it| (it.snapshot_id, it.size_bytes)))
            .collect();
        assert_eq!(
            listed,
            self.volumes
                .values()
                .chain(self.snapshots.values())
                .map(|(id, expected)| (id.clone(), expected.size))
                .collect()
        );
    }
}

#[test]
fn racing_cancelled_and_paused_calls_leave_what_the_model_says() {
    let (lab, random) =
        (Lab::alone(&[]), std::env::var("MODEL_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1));
    let mut run = Run {
        controllers: [lab.driver(), lab.driver()],
        lab,
        random,
        pauses_left: rounds(5, 40),
        sleeper: None,
        volumes: BTreeMap::new(),
        snapshots: BTreeMap::new(),
    };
    for _ in 0..rounds(100, 500) {
        run.step();
        match &mut run.sleeper {
            Some((_, 0)) => run.wake(),
            Some((_, steps)) => *steps -= 1,
            None => {}
        }
        run.check();
    }
    run.wake();
    run.pauses_left = 0;
    for (snapshot_id, expected) in std::mem::take(&mut run.snapshots).into_values() {
        run.create(run.volumes.keys().max().map_or(0, |last| last + 1), Some((snapshot_id.clone(), expected)));
        run.send(DeleteSnapshotRequest { snapshot_id, ..Default::default() });
    }
    for (volume_id, expected) in std::mem::take(&mut run.volumes).into_values() {
        assert_eq!(run.lab.first_byte(&volume_id), expected.first_byte);
        run.send(DeleteVolumeRequest { volume_id, ..Default::default() });
    }
    run.lab.assert_pool_empties();
}
