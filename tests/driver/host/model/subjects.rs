//! Finds what an operation needs, or makes it. So every operation can run at any point of a run.

use super::expected::{Class, Layout, Model, PoolKey, Retention, SnapshotKey, State, VolumeKey};
use super::run::Run;

/// Every step reads all volumes and snapshots, so their number is kept small.
const MOST_VOLUMES: usize = 5;
const MOST_SNAPSHOTS: usize = 6;

pub const RETAINED: Class = Class { layout: Layout::Default, retention: Retention::Long, is_encrypted: false };

impl Run {
    pub fn any_class(&mut self) -> Class {
        let is_encrypted = self.dice.one_in(6);
        self.any_class_for_copy(is_encrypted)
    }

    /// A clone or a restore is encrypted if its source is.
    pub fn any_class_for_copy(&mut self, is_encrypted: bool) -> Class {
        let mut layouts = vec![Layout::Default, Layout::LayeringOnly];
        // Small objects would make the 16 MiB of a LUKS header slow to read.
        if !is_encrypted {
            layouts.push(Layout::FastDiff);
        }
        let retentions = [Retention::None, Retention::None, Retention::None, Retention::Short, Retention::Long];
        Class {
            layout: self.dice.pick(&layouts).unwrap(),
            retention: self.dice.pick(&retentions).unwrap(),
            is_encrypted,
        }
    }

    pub fn any_pool(&mut self) -> PoolKey {
        self.dice.pick(&Vec::from_iter(self.model.pools.keys().copied())).unwrap()
    }

    /// A pool in which no live volume has an image of that name.
    pub fn pool_without(&mut self, image: &str) -> PoolKey {
        let mut pools = Vec::from_iter(self.model.pools.keys().copied());
        pools.retain(|pool| self.model.volume_with_image(*pool, image).is_none());
        match self.dice.pick(&pools) {
            Some(pool) => pool,
            None => self.create_pool(),
        }
    }

    pub fn any_volume(&mut self) -> VolumeKey {
        let class = self.any_class();
        self.volume_where(class, |_, _| true)
    }

    /// A live volume that fits, or else a new volume of `class` with some data.
    pub fn volume_where(&mut self, class: Class, fits: impl Fn(&Model, VolumeKey) -> bool) -> VolumeKey {
        if let Some(volume) = self.find_volume(State::Live, fits) {
            return volume;
        }
        self.new_volume_with_data(class)
    }

    /// A live volume that has the retention and the encryption of `class`.
    pub fn volume_like(&mut self, class: Class, has_snapshots: bool) -> VolumeKey {
        let volume = self.volume_where(class, |model, key| {
            let volume = &model[key];
            let is_bare = model.snapshots_of(key).is_empty() && volume.undo.is_empty();
            volume.class.retention == class.retention
                && volume.class.is_encrypted == class.is_encrypted
                && volume.is_adopted
                && (has_snapshots || is_bare)
        });
        if has_snapshots {
            self.snapshot_on_image_of(volume);
        }
        volume
    }

    pub fn new_volume_with_data(&mut self, class: Class) -> VolumeKey {
        let volume = self.create(class);
        self.write(volume);
        volume
    }

    pub fn find_volume(&mut self, state: State, fits: impl Fn(&Model, VolumeKey) -> bool) -> Option<VolumeKey> {
        let mut volumes = self.model.volumes_in_state(state);
        volumes.retain(|key| fits(&self.model, *key));
        self.dice.pick(&volumes)
    }

    pub fn any_snapshot(&mut self) -> SnapshotKey {
        if let Some(snapshot) = self.dice.pick(&Vec::from_iter(self.model.snapshots.keys().copied())) {
            return snapshot;
        }
        let volume = self.any_volume();
        self.snapshot(volume)
    }

    /// Returns a snapshot that this driver has taken of the live volume.
    pub fn snapshot_on_image_of(&mut self, volume: VolumeKey) -> SnapshotKey {
        match self.dice.pick(&self.model.snapshots_on_image_of(volume)) {
            Some(snapshot) => snapshot,
            None => self.snapshot(volume),
        }
    }

    pub fn free_volume_name(&mut self) -> String {
        let live = self.model.volumes_in_state(State::Live);
        let taken: Vec<String> = live.into_iter().filter_map(|key| self.model[key].name.clone()).collect();
        self.free_name("volume", &taken)
    }

    pub fn free_snapshot_name(&mut self) -> String {
        let taken: Vec<String> = self.model.snapshots.values().map(|snapshot| snapshot.name.clone()).collect();
        self.free_name("snapshot", &taken)
    }

    /// Takes one of the first two free names, so that names are used again soon.
    pub fn free_name(&mut self, prefix: &str, taken: &[String]) -> String {
        let mut free = (0..).map(|number| format!("{prefix}-{number}")).filter(|name| !taken.contains(name));
        free.nth(self.dice.below(2)).unwrap()
    }

    pub fn make_room(&mut self) {
        while self.model.volumes_in_state(State::Live).len() > MOST_VOLUMES {
            let volume = self.any_volume();
            self.delete(volume);
        }
        while self.model.snapshots.len() > MOST_SNAPSHOTS {
            let snapshot = self.any_snapshot();
            self.delete_snapshot(snapshot);
        }
    }
}
