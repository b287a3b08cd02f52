//! Moves volumes between pools: at once, by way of a copy that waits, and across a kill.

use serde_json::Value;

use super::expected::{Class, PoolKey, State, VolumeKey};
use super::run::Run;
use crate::support::*;

fn outcome(report: &Value) -> &str {
    report["moves"].as_array().unwrap().last().unwrap()["outcome"].as_str().unwrap()
}

impl Run {
    /// Another pool that has no image of the volume's name.
    fn destination_for(&mut self, key: VolumeKey) -> PoolKey {
        let volume = &self.model[key];
        let mut pools = Vec::from_iter(self.model.pools.keys().copied());
        pools.retain(|pool| *pool != volume.pool && self.model.volume_with_image(*pool, &volume.image).is_none());
        match self.dice.pick(&pools) {
            Some(pool) => pool,
            None => self.create_pool(),
        }
    }

    /// The snapshots that ceph-csi took are images of their own, and move before their volume.
    fn apply_move_of_snapshot_images(&mut self, key: VolumeKey, pool: PoolKey) {
        for snapshot in self.model.snapshots_of(key) {
            if self.model[snapshot].own_image_in.is_some() {
                self.model[snapshot].own_image_in = Some(pool);
            }
        }
        self.adopt(key);
    }

    pub fn move_to(&mut self, key: VolumeKey, pool: PoolKey) {
        let (id, name) = (self.model[key].id.clone(), self.model.pools[&pool].clone());
        let report = self.repeatable_command(&["move", &id, "--pool", &name]);
        assert!(["moved", "alreadyThere"].contains(&outcome(&report)), "{report}");
        self.apply_move(key, pool);
        self.apply_move_of_snapshot_images(key, pool);
    }

    pub fn apply_move(&mut self, key: VolumeKey, pool: PoolKey) {
        let volume = &mut self.model[key];
        volume.former_pools.insert(volume.pool);
        volume.pool = pool;
        volume.copy_in = None;
    }

    pub fn move_volume(&mut self, key: VolumeKey) {
        let pool = self.destination_for(key);
        self.move_to(key, pool);
    }

    /// Moves the image that keeps the snapshots of a deleted volume.
    pub fn move_tombstone(&mut self, class: Class) {
        let key = self.volume_where(class, |model, key| model[key].class == class && !model[key].has_handle());
        self.snapshot_on_image_of(key);
        self.delete(key);
        self.move_volume(key);
    }

    /// The delete was killed before it could rename the image, and is repeated after the move.
    pub fn move_half_deleted_volume(&mut self) {
        let key = self.new_volume_with_data(Class::default());
        self.snapshot(key);
        self.kill_call_at("delete.rename", self.delete_request(key));
        self.move_volume(key);
        self.delete(key);
    }

    /// The move of a volume that is in use only makes a copy.
    pub fn leave_copy(&mut self, key: VolumeKey) {
        let pool = self.destination_for(key);
        let (id, name) = (self.model[key].id.clone(), self.model.pools[&pool].clone());
        self.note(format!("move {key:?} to {name} while it is in use"));
        self.admin.open_image(&self.model.spec(key));
        eventually("the move has made its copy", || {
            let (code, out, messages) = self.lab.operate(&["move", &id, "--pool", &name, "--output=json"]);
            assert!(code == 3 || messages.contains("retry"), "the move ended with {code}: {out}{messages}");
            code == 3 && outcome(&serde_json::from_str(&out).unwrap()) == "copied"
        });
        self.admin.close_image();
        self.model[key].copy_in = Some(pool);
        self.apply_move_of_snapshot_images(key, pool);
    }

    pub fn volume_with_copy(&mut self) -> VolumeKey {
        if let Some(key) = self.find_volume(State::Live, |model, key| model[key].copy_in.is_some()) {
            return key;
        }
        let key = self.any_volume();
        self.leave_copy(key);
        key
    }

    pub fn finish_move(&mut self, key: VolumeKey) {
        let pool = self.model[key].copy_in.unwrap();
        self.write(key);
        if let Some(namesake) = self.model.volume_with_image(pool, &self.model[key].image) {
            self.delete(namesake);
        }
        self.move_to(key, pool);
    }

    pub fn cancel_move(&mut self, key: VolumeKey) {
        let id = self.model[key].id.clone();
        assert_eq!(outcome(&self.command(&["move", &id, "--cancel"])), "cancelled");
        self.model[key].copy_in = None;
    }

    fn kill_move_at(&mut self, point: &str) -> (VolumeKey, PoolKey) {
        let class = self.any_class();
        // A volume of ceph-csi's may have snapshot images, and the kill would hit the move of the first of those.
        let key = self.volume_where(class, |model, key| !model[key].has_handle());
        let pool = self.destination_for(key);
        let (id, name) = (self.model[key].id.clone(), self.model.pools[&pool].clone());
        self.kill_command_at(point, &["move", &id, "--pool", &name]);
        (key, pool)
    }

    /// The copy is complete, but the source is still the volume.
    pub fn kill_move_before_cutover(&mut self) -> VolumeKey {
        let (key, pool) = self.kill_move_at("move.decide");
        self.model[key].copy_in = Some(pool);
        key
    }

    /// The next call on the volume finishes the cutover, and the next run of the command removes the source.
    pub fn kill_move_during_cutover(&mut self) {
        let point = self.dice.pick(&["move.decided", "move.landed"]).unwrap();
        let (key, pool) = self.kill_move_at(point);
        self.apply_move(key, pool);
        assert_eq!(self.controllers[0].spec_of(&self.model[key].id), self.model.spec(key).to_string());
        self.check();
        self.move_to(key, pool);
    }
}
