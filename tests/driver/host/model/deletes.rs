//! Deletes, undeletes and purges volumes.

use super::expected::{Class, Retention, State, VolumeKey};
use super::run::{Run, call_while_aborted};
use super::subjects::RETAINED;
use crate::support::csi::DeleteVolumeRequest;
use crate::support::*;

impl Run {
    pub fn delete_request(&self, key: VolumeKey) -> DeleteVolumeRequest {
        DeleteVolumeRequest { volume_id: self.model[key].id.clone(), ..Default::default() }
    }

    pub fn delete(&mut self, key: VolumeKey) {
        self.note(format!("delete {key:?}"));
        self.send(self.delete_request(key));
        let volume = &mut self.model[key];
        volume.state = if volume.class.retention == Retention::Long { State::Retained } else { State::Deleted };
        volume.is_adopted = true;
        if volume.state == State::Deleted {
            volume.copy_in = None;
        }
        volume.undo.clear();
    }

    /// An orchestrator may repeat a delete at any time, when the name may be another volume's.
    pub fn repeat_old_deletes(&mut self) {
        for state in [State::Retained, State::Deleted] {
            if let Some(key) = self.find_volume(state, |_, _| true) {
                self.note(format!("delete {key:?} again"));
                self.send(self.delete_request(key));
                assert_refused(self.controllers[0].expand(&self.model[key].id, GIB), Code::NotFound, "");
            }
        }
        if let Some(id) = self.dice.pick(&self.model.deleted_snapshot_ids) {
            self.note(format!("delete {id} again"));
            retry(|| self.controllers[1].delete_snapshot(&id));
            assert_refused(self.controllers[1].get_snapshot(&id), Code::NotFound, "");
        }
    }

    /// A user opens the image between the two checks of the delete, which must then turn back.
    pub fn refuse_delete(&mut self, key: VolumeKey) {
        self.note(format!("a user opens {key:?} while a third controller deletes it"));
        let request = self.delete_request(key);
        let controller = self.lab.driver_with(|command| _ = command.env("RBD_CSI_HOLD_AT", "delete.marked"));
        std::thread::scope(|scope| {
            let call = scope.spawn(|| call_while_aborted(&controller, &request));
            controller.await_point("delete.marked");
            self.admin.open_image(&self.model.spec(key));
            controller.release_held_thread();
            assert_refused(call.join().unwrap(), Code::FailedPrecondition, "in use");
        });
        self.admin.close_image();
        controller.wake_and_finish();
    }

    pub fn delete_after_kill(&mut self) {
        let class = self.any_class();
        let has_snapshots = self.dice.one_in(2);
        let key = self.volume_like(class, has_snapshots);
        let last_point = if has_snapshots { "delete.rename" } else { "delete.trash" };
        let point = self.dice.pick(&["delete.marked", last_point]).unwrap();
        self.kill_call_at(point, self.delete_request(key));
        self.delete(key);
    }

    /// A deleted volume that can be undeleted.
    pub fn retained_volume(&mut self, has_snapshots: bool, is_encrypted: bool) -> VolumeKey {
        let found = self.find_volume(State::Retained, |model, key| {
            model.snapshots_on_image_of(key).is_empty() != has_snapshots
                && model[key].class.is_encrypted == is_encrypted
        });
        if let Some(key) = found {
            return key;
        }
        let key = self.volume_like(Class { is_encrypted, ..RETAINED }, has_snapshots);
        self.delete(key);
        key
    }

    pub fn undelete(&mut self, key: VolumeKey) {
        let id = self.model[key].id.clone();
        if let Some(newer) = self.model.volume_with_image(self.model[key].pool, &self.model[key].image) {
            self.note(format!("{newer:?} has the name of {key:?}, so an undelete is refused"));
            self.lab.assert_fails(&["undelete", &id], 1, "a newer volume has the name");
            self.delete(newer);
        }
        self.repeatable_command(&["undelete", &id]);
        self.model[key].state = State::Live;
        if self.model[key].copy_in.take().is_some() {
            // The move may come back with the volume, also if a controller has removed the copy by now.
            eventually("no move is pending", || {
                self.lab.operate(&["move", &id, "--cancel"]).2.contains("not being moved")
            });
        }
    }

    pub fn purge(&mut self, key: VolumeKey) {
        let id = self.model[key].id.clone();
        self.command(&["purge", &id]);
        self.model[key].copy_in = None;
        self.model[key].state = State::Deleted;
    }

    pub fn purge_after_kill(&mut self) {
        let has_snapshots = self.dice.one_in(2);
        let key = self.retained_volume(has_snapshots, false);
        let id = self.model[key].id.clone();
        self.kill_command_at("purge.end_retention", &["purge", &id]);
        self.purge(key);
    }
}
