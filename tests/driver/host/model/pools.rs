//! Creates and renames pools, and empties and deletes them.

use super::expected::{PoolKey, State};
use super::run::Run;
use crate::support::*;

impl Run {
    /// It is often the former name of a pool that has been renamed or deleted.
    fn free_pool_name(&mut self) -> String {
        let taken = Vec::from_iter(self.model.pools.values().cloned());
        self.free_name("pool", &taken)
    }

    pub fn create_pool(&mut self) -> PoolKey {
        let name = self.free_pool_name();
        self.create_pool_named(&name)
    }

    fn create_pool_named(&mut self, name: &str) -> PoolKey {
        self.note(format!("create the pool {name}"));
        self.admin.create_pool(name);
        self.model.add_pool(name)
    }

    pub fn rename_pool(&mut self) {
        let pool = self.any_pool();
        let new = self.free_pool_name();
        let old = self.model.pools.insert(pool, new.clone()).unwrap();
        self.note(format!("rename the pool {old} to {new}"));
        self.admin.rename_pool(&old, &new);
        if self.dice.one_in(2) && self.model.pools.len() < 3 {
            self.create_pool_named(&old);
        }
    }

    /// Moves everything out of a pool as the manual says, deletes the pool, and makes a pool of the same name.
    pub fn replace_pool(&mut self) {
        let old = self.any_pool();
        let others = Vec::from_iter(self.model.pools.keys().copied().filter(|pool| *pool != old));
        let new = self.dice.pick(&others).unwrap_or_else(|| self.create_pool());
        self.clear_obstacles(old, new);
        self.move_all(old, new);
        let name = self.model.pools.remove(&old).unwrap();
        self.note(format!("delete the pool {name}"));
        self.admin.delete_pool(&name);
        self.check();
        self.create_pool_named(&name);
    }

    /// Does what the command would ask for.
    fn clear_obstacles(&mut self, old: PoolKey, new: PoolKey) {
        for key in self.model.volumes_in_state(State::Live) {
            let volume = &self.model[key];
            if volume.pool == old && self.model.volume_with_image(new, &volume.image).is_some() {
                self.delete(key);
            } else if volume.copy_in == Some(old) {
                self.cancel_move(key);
            }
        }
        // An image in the trash can be neither moved nor flattened.
        for key in self.model.volumes_in_state(State::Retained) {
            let volume = &self.model[key];
            let is_in_trash = self.model.snapshots_on_image_of(key).is_empty();
            if is_in_trash && (volume.pool == old || !volume.ancestors.is_empty()) {
                self.purge(key);
            }
        }
    }

    fn move_all(&mut self, old: PoolKey, new: PoolKey) {
        let (from, to) = (self.model.pools[&old].clone(), self.model.pools[&new].clone());
        self.note(format!("rbd-csi move --from-pool {from} --pool {to}"));
        eventually("the pool holds no image", || {
            let (code, out, messages) = self.lab.operate(&["move", "--from-pool", &from, "--pool", &to]);
            assert!(code == 0 || code == 3, "the command ended with {code}: {out}{messages}");
            if code == 3 {
                println!("{out}{messages}");
                for pool in self.model.pools.values() {
                    self.admin.remove_old_images(pool);
                }
            }
            code == 0
        });
        for key in self.model.all_volumes() {
            if self.model[key].pool == old {
                self.apply_move(key, new);
                self.model[key].is_adopted = true;
            }
        }
        for snapshot in self.model.snapshots.values_mut() {
            if snapshot.own_image_in == Some(old) {
                snapshot.own_image_in = Some(new);
                snapshot.is_adopted = true;
            }
        }
    }
}
