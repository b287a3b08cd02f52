//! Reverts volumes to their snapshots, and undoes and forgets those reverts.

use std::rc::Rc;

use serde_json::Value;

use super::expected::{Bytes, Class, SnapshotKey, State, VolumeKey};
use super::run::Run;
use super::subjects::RETAINED;
use crate::support::*;

impl Run {
    /// Sets the model to what the command has done. The volume keeps its size.
    fn apply_revert(&mut self, key: VolumeKey, target: &Bytes, report: &Value) {
        let volume = &mut self.model[key];
        let mut bytes = target.to_vec();
        bytes.resize(volume.bytes.len(), 0);
        let before = std::mem::replace(&mut volume.bytes, Rc::new(bytes));
        match report["undo"].as_str() {
            Some(name) => volume.undo.push((name.to_owned(), before)),
            None => assert!(before == volume.bytes, "the revert has kept no snapshot of the state before: {report}"),
        }
    }

    pub fn revert_to(&mut self, snapshot: SnapshotKey) {
        let key = self.model[snapshot].volume;
        let (id, target) = (self.model[key].id.clone(), self.model[snapshot].clone());
        let report = self.command(&["revert", &id, "--to", &target.id]);
        self.apply_revert(key, &target.bytes, &report);
        self.adopt(key);
    }

    pub fn revert(&mut self) -> VolumeKey {
        let class = self.any_class();
        let key = self.volume_where(class, |model, key| !model.snapshots_of(key).is_empty());
        let snapshot = match self.dice.pick(&self.model.snapshots_of(key)) {
            Some(snapshot) => snapshot,
            None => self.snapshot(key),
        };
        self.write(key);
        self.revert_to(snapshot);
        key
    }

    fn reverted_volume(&mut self) -> VolumeKey {
        match self.find_volume(State::Live, |model, key| !model[key].undo.is_empty()) {
            Some(key) => key,
            None => self.revert(),
        }
    }

    pub fn undo_revert(&mut self) {
        let key = self.reverted_volume();
        let id = self.model[key].id.clone();
        let (name, bytes) = self.dice.pick(&self.model[key].undo).unwrap();
        let report = self.command(&["revert", &id, "--to", &name]);
        self.apply_revert(key, &bytes, &report);
    }

    pub fn forget_reverts_of_any_volume(&mut self) {
        let key = self.reverted_volume();
        self.forget_reverts(key);
    }

    pub fn forget_reverts(&mut self, key: VolumeKey) {
        let id = self.model[key].id.clone();
        let report = self.command(&["revert", &id, "--forget"]);
        assert_eq!(report["removed"].as_array().unwrap().len(), self.model[key].undo.len(), "{report}");
        self.model[key].undo.clear();
    }

    /// The snapshot that would undo the revert goes with the volume, so the image goes to the trash.
    pub fn purge_reverted_volume(&mut self) {
        let key = self.volume_like(RETAINED, true);
        let snapshot = self.snapshot_on_image_of(key);
        self.write(key);
        self.revert_to(snapshot);
        self.delete_snapshots_of(key);
        self.delete(key);
        self.purge(key);
    }

    /// Returns the snapshot that the volume was to go back to.
    pub fn kill_revert(&mut self, key: VolumeKey) -> SnapshotKey {
        let snapshot = self.snapshot_on_image_of(key);
        self.write(key);
        let (id, target) = (self.model[key].id.clone(), self.model[snapshot].id.clone());
        self.kill_command_at("revert.write", &["revert", &id, "--to", &target]);
        assert_refused(self.controllers[0].snapshot("of-half-reverted", &id), Code::Aborted, "is being reverted");
        snapshot
    }

    pub fn resume_killed_revert(&mut self) {
        let key = self.any_volume();
        self.kill_revert(key);
        let snapshot = self.snapshot_on_image_of(key);
        self.revert_to(snapshot);
    }

    /// A volume that is retained comes back with its revert still unfinished.
    pub fn delete_half_reverted_volume(&mut self, class: Class) {
        let key = self.volume_like(class, true);
        let snapshot = self.kill_revert(key);
        self.refuse_delete(key);
        self.delete(key);
        if self.model[key].state == State::Retained {
            self.undelete(key);
            self.revert_to(snapshot);
        }
    }
}
