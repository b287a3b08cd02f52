//! Compares the cluster and the driver's listings with the model.

use super::expected::{SnapshotKey, State, VolumeKey};
use super::run::Run;
use crate::support::csi::*;
use crate::support::*;

/// A snapshot's ID, its volume's ID and its size.
type ListedSnapshot = (String, String, i64);

#[track_caller]
pub fn assert_same_bytes(what: &str, actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "{what} has the wrong size");
    if actual != expected {
        let offset = actual.iter().zip(expected).position(|(one, other)| one != other).unwrap();
        panic!("{what} has {} at offset {offset}, and should have {}", actual[offset], expected[offset]);
    }
}

impl Run {
    pub fn check(&mut self) {
        self.check_list_volumes();
        self.check_list_snapshots();
        for volume in self.model.all_volumes() {
            self.check_snapshots_of(volume);
        }
        for volume in self.model.volumes_in_state(State::Live) {
            self.check_volume(volume);
        }
        for snapshot in Vec::from_iter(self.model.snapshots.keys().copied()) {
            self.check_snapshot(snapshot);
        }
    }

    pub fn check_volume(&mut self, key: VolumeKey) {
        let spec = self.model.spec(key);
        let volume = &self.model[key];
        assert_same_bytes(&format!("{key:?} in {spec}"), &self.admin.read(&spec), &volume.bytes);
        if volume.passphrase.is_some() {
            let record = self.admin.record(&spec);
            let name = record["encryption"]["keys"][0]["name"].as_str().unwrap();
            assert!(self.vault.passphrase(name) == volume.passphrase, "Vault lacks the key {name} of {key:?}");
        }
    }

    fn check_snapshot(&mut self, key: SnapshotKey) {
        let snapshot = &self.model[key];
        let (spec, name, id) = match snapshot.own_image_in {
            Some(pool) => {
                let image = format!("csi-snap-{}", &snapshot.id[snapshot.id.len() - 36..]);
                (self.model.spec_in(pool, &image), image, None)
            }
            None => {
                (self.model.spec(snapshot.volume), format!("csi-snap-{}", key_in(&snapshot.id)), Some(&*snapshot.id))
            }
        };
        let actual = self.admin.read_snapshot(&spec, &name, id);
        assert_same_bytes(&format!("{key:?} in {spec}@{name}"), &actual, &snapshot.bytes);
    }

    fn check_list_volumes(&self) {
        let mut listed = Vec::new();
        for entry in retry(|| self.controllers[0].call(ListVolumesRequest::default())).entries {
            let Volume { volume_id, capacity_bytes, volume_context: context, .. } = entry.volume.unwrap();
            listed.push((volume_id, capacity_bytes, format!("{}/{}", context["pool"], context["imageName"])));
        }
        let mut expected = Vec::new();
        for key in self.model.volumes_in_state(State::Live) {
            let volume = &self.model[key];
            if volume.is_adopted {
                expected.push((volume.id.clone(), volume.size(), self.model.spec(key).to_string()));
            }
        }
        listed.sort();
        expected.sort();
        assert_eq!(listed, expected, "ListVolumes differs from the model");
    }

    fn check_list_snapshots(&self) {
        let adopted = self.model.snapshots.keys().copied().filter(|key| self.model[*key].is_adopted);
        assert_eq!(self.list_snapshots(""), self.as_listed(adopted), "ListSnapshots differs from the model");
    }

    fn check_snapshots_of(&self, key: VolumeKey) {
        let volume = &self.model[key];
        let snapshots = self.model.snapshots_of(key);
        if volume.state == State::Deleted && snapshots.is_empty() {
            return;
        }
        // This listing would adopt them, and other operations are to meet them first.
        if !volume.is_adopted || snapshots.iter().any(|snapshot| !self.model[*snapshot].is_adopted) {
            return;
        }
        let expected = self.as_listed(snapshots.into_iter());
        assert_eq!(self.list_snapshots(&volume.id), expected, "ListSnapshots of {key:?} differs from the model");
    }

    /// Lists all snapshots if the volume's ID is empty.
    pub fn list_snapshots(&self, volume_id: &str) -> Vec<ListedSnapshot> {
        let request = ListSnapshotsRequest { source_volume_id: volume_id.to_owned(), ..Default::default() };
        let mut listed = Vec::new();
        for entry in retry(|| self.controllers[1].call(request.clone())).entries {
            let snapshot = entry.snapshot.unwrap();
            listed.push((snapshot.snapshot_id, snapshot.source_volume_id, snapshot.size_bytes));
        }
        listed.sort();
        listed
    }

    fn as_listed(&self, snapshots: impl Iterator<Item = SnapshotKey>) -> Vec<ListedSnapshot> {
        let mut expected = Vec::new();
        for key in snapshots {
            let snapshot = &self.model[key];
            expected.push((snapshot.id.clone(), self.model[snapshot.volume].id.clone(), self.model.snapshot_size(key)));
        }
        expected.sort();
        expected
    }

    /// Restores every snapshot, deletes everything, and waits until the pools and Vault are empty.
    pub fn finish(&mut self) {
        self.history.add("delete everything".to_owned());
        self.pauses_left = 0;
        self.wake_sleeper();
        self.check();
        for snapshot in Vec::from_iter(self.model.snapshots.keys().copied()) {
            self.restore(snapshot);
            self.delete_snapshot(snapshot);
        }
        for volume in self.model.volumes_in_state(State::Live) {
            self.check_volume(volume);
            self.delete(volume);
        }
        for volume in self.model.volumes_in_state(State::Retained) {
            self.purge(volume);
        }
        self.check();
        self.history.add("wait until the pools are empty".to_owned());
        for pool in self.model.pools.values() {
            self.lab.in_pool(pool, Lab::assert_pool_empties);
        }
        assert_eq!(self.vault.names(), Vec::<String>::new(), "keys are left in Vault");
        self.history.add("done".to_owned());
    }
}

/// The part of a snapshot's ID that tells it from the other snapshots of its volume.
pub fn key_in(snapshot_id: &str) -> &str {
    snapshot_id.rsplit_once('@').unwrap().1
}
