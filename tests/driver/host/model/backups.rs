//! Exports volumes, and imports the exports under any name: with a new ID or with the old ID.

use std::rc::Rc;

use super::admin::ImageSpec;
use super::checks::{assert_same_bytes, key_in};
use super::expected::{Backup, Class, Layout, Model, Origin, PoolKey, Retention, Snapshot, State, Volume, VolumeKey};
use super::run::Run;
use crate::support::*;

/// The name under which a backup is restored.
#[derive(Clone, Copy, PartialEq)]
pub enum Name {
    New,
    OfVolume,
}

fn can_be_exported(model: &Model, key: VolumeKey) -> bool {
    // An unfinished move has snapshots of its own, which the export would carry as foreign snapshots.
    !model[key].has_handle() && model[key].copy_in.is_none()
}

/// Whether the keys that the backup names still exist.
fn can_be_opened(model: &Model, backup: &Backup) -> bool {
    let volume = &model[backup.volume];
    !volume.class.is_encrypted || (volume.state == State::Live && volume.id == backup.id)
}

impl Run {
    pub fn export_any_volume(&mut self) -> Backup {
        let class = self.any_class();
        let key = self.volume_where(class, can_be_exported);
        self.export(key)
    }

    fn export(&mut self, key: VolumeKey) -> Backup {
        let file = self.lab.path(&format!("backup-{}", self.model.next_number()));
        let volume = &self.model[key];
        let mut backup = Backup {
            file,
            volume: key,
            id: volume.id.clone(),
            image: volume.image.clone(),
            bytes: volume.bytes.clone(),
            snapshots: Vec::new(),
            undo: Vec::new(),
        };
        // `rbd export` fails on the hidden snapshots that RBD keeps for clones.
        let has_been_cloned = self.model.all_volumes().iter().any(|other| self.model[*other].ancestors.contains(&key));
        if has_been_cloned && volume.class.layout != Layout::NoLayering {
            self.export_snapshot(&mut backup);
        } else {
            self.export_image(&mut backup);
        }
        self.model.backups.push(backup.clone());
        backup
    }

    /// Exports the idle volume with its snapshots.
    fn export_image(&mut self, backup: &mut Backup) {
        let (key, file) = (backup.volume, &backup.file);
        self.note(format!("export {key:?} to {file:?}"));
        self.lab.sh(&format!("rbd export --no-progress --export-format 2 {} - >{file:?}", self.model.spec(key)));
        backup.snapshots = self.model.snapshots_of(key).into_iter().map(|key| self.model[key].clone()).collect();
        backup.undo = self.model[key].undo.clone();
    }

    /// Exports a temporary clone of a snapshot, as the manual's full backup does.
    fn export_snapshot(&mut self, backup: &mut Backup) {
        let snapshot = self.snapshot_on_image_of(backup.volume);
        let (spec, file) = (self.model.spec(backup.volume), &backup.file);
        self.note(format!("export {snapshot:?} to {file:?}"));
        let (clone, key) = (format!("{}/backup", spec.pool), key_in(&self.model[snapshot].id));
        self.lab.sh(&format!(
            "rbd clone --rbd-default-clone-format=2 {spec}@csi-snap-{key} {clone}
             rbd export --no-progress --export-format 2 {clone} - >{file:?}
             rbd rm --no-progress {clone}"
        ));
        backup.bytes = self.model[snapshot].bytes.clone();
    }

    fn find_backup(&mut self, fits: impl Fn(&Model, &Backup) -> bool) -> Option<Backup> {
        let mut backups = self.model.backups.clone();
        backups.retain(|backup| fits(&self.model, backup));
        self.dice.pick(&backups)
    }

    fn restore_backup(&mut self, backup: &Backup, name: Name) -> (PoolKey, ImageSpec) {
        let pool = self.pool_without(&backup.image);
        (pool, self.restore_backup_in(pool, backup, name))
    }

    fn restore_backup_in(&mut self, pool: PoolKey, backup: &Backup, name: Name) -> ImageSpec {
        let image = match name {
            Name::New => format!("restored-{}", self.model.next_number()),
            Name::OfVolume => backup.image.clone(),
        };
        let spec = self.model.spec_in(pool, &image);
        self.note(format!("restore {:?} as {spec}", backup.file));
        self.lab.sh(&format!("rbd import --no-progress --export-format 2 {:?} {spec}", backup.file));
        spec
    }

    /// The snapshots in the backup come along, with IDs under the ID of the volume.
    fn add_snapshots_of_backup(&mut self, key: VolumeKey, backup: &Backup) {
        let listed = self.list_snapshots(&self.model[key].id);
        for old in &backup.snapshots {
            let found = listed.iter().find(|(id, ..)| key_in(id) == key_in(&old.id));
            let (id, ..) = found.unwrap_or_else(|| panic!("the snapshot {} has not come along", old.id));

            self.model.add_snapshot(Snapshot { id: id.clone(), volume: key, ..old.clone() });
        }
    }

    fn import_as_new_volume(&mut self, backup: &Backup, pool: PoolKey, spec: &ImageSpec) -> VolumeKey {
        let report = self.repeatable_command(&["import", &spec.to_string()]);
        let id = report["id"].as_str().unwrap().to_owned();
        assert_ne!(id, backup.id);
        let source = &self.model[backup.volume];
        let mut volume = Volume::new(id, spec.image.clone(), pool, source.class, backup.bytes.clone());
        volume.origin = Origin::Imported;
        volume.passphrase = source.passphrase.clone();
        volume.undo = backup.undo.clone();
        if spec.image == backup.image {
            volume.name = source.name.clone();
        }
        let key = self.model.add_volume(volume);
        self.note(format!("{key:?} is {}", self.model[key].id));
        self.add_snapshots_of_backup(key, backup);
        key
    }

    pub fn import_with_new_id(&mut self) {
        let backup = self.find_backup(can_be_opened).unwrap_or_else(|| self.export_any_volume());
        let (pool, spec) = self.restore_backup(&backup, Name::New);
        self.import_as_new_volume(&backup, pool, &spec);
    }

    /// A backup under the name of a volume that exists is never taken for that volume.
    pub fn restore_beside_original(&mut self) {
        let has_original = |model: &Model, backup: &Backup| {
            let volume = &model[backup.volume];
            volume.state == State::Live && volume.id == backup.id
        };
        let backup = self.find_backup(has_original).unwrap_or_else(|| self.export_any_volume());
        let (pool, spec) = self.restore_backup(&backup, Name::OfVolume);
        self.write(backup.volume);
        self.grow(backup.volume);
        self.check();
        assert_same_bytes("the restored backup", &self.admin.read(&spec), &backup.bytes);
        self.import_as_new_volume(&backup, pool, &spec);
    }

    /// Gives a backup the ID of its volume, once that volume is gone with all its snapshots.
    pub fn import_with_old_id(&mut self, name: Name) {
        // The keys of an encrypted volume go with the volume, and a short retention would end at an unknown time.
        let fits = |model: &Model, key: VolumeKey| {
            !model[key].class.is_encrypted && model[key].class.retention != Retention::Short
        };
        let found =
            self.find_backup(|model, backup| fits(model, backup.volume) && model[backup.volume].id == backup.id);
        let backup = found.unwrap_or_else(|| {
            let key = self.volume_where(Class::default(), |model, key| fits(model, key) && can_be_exported(model, key));
            self.export(key)
        });
        self.replace_by_backup(&backup, name);
    }

    /// The image is lost, so its snapshot was never deleted, and comes back. The revert is then run again.
    pub fn import_half_reverted_backup(&mut self) {
        let key = self.new_volume_with_data(Class::default());
        let snapshot = self.kill_revert(key);
        let backup = self.export(key);
        // Every other import would refuse this backup.
        self.model.backups.pop();
        let original = self.model.spec(key);
        self.note(format!("an administrator removes the image of {key:?}"));
        self.lab.sh(&format!("rbd snap purge --no-progress {original}; rbd rm --no-progress {original}"));
        let spec = self.restore_backup_in(self.model[key].pool, &backup, Name::New);
        self.import_under_id(spec, &backup, &["--force"]);
        self.revert_to(snapshot);
    }

    fn import_under_id(&mut self, mut spec: ImageSpec, backup: &Backup, flags: &[&str]) {
        let flags = [&["--id", &backup.id], flags].concat();
        self.maybe_run_and_kill(&[&["import", &spec.to_string()], &flags[..]].concat());
        // The killed run may have given the image the name in the ID.
        if !self.lab.sh(&format!("rbd ls {}", spec.pool)).lines().any(|image| image == spec.image) {
            spec.image = backup.image.clone();
        }
        let report = self.command(&[&["import", &spec.to_string()], &flags[..]].concat());
        assert_eq!(report["id"], backup.id);
    }

    fn replace_by_backup(&mut self, backup: &Backup, name: Name) {
        let key = backup.volume;
        if self.model[key].state == State::Live {
            self.delete(key);
        }
        self.delete_snapshots_of(key);
        if self.model[key].state == State::Retained {
            self.purge(key);
        }
        let (pool, spec) = self.restore_backup(backup, name);
        self.import_under_id(spec, backup, &[]);
        let volume = &mut self.model[key];
        volume.state = State::Live;
        volume.former_pools.insert(volume.pool);
        volume.pool = pool;
        volume.bytes = backup.bytes.clone();
        volume.undo = backup.undo.clone();
        // The backup's snapshots have all been deleted, and must stay deleted unless the evidence has gone with a pool.
        if self.model[key].former_pools.iter().all(|pool| self.model.pools.contains_key(pool)) {
            return;
        }
        for (id, ..) in self.list_snapshots(&backup.id) {
            let snapshot = backup.snapshots.iter().find(|snapshot| snapshot.id == id).expect("it is from the backup");
            self.model.deleted_snapshot_ids.retain(|deleted| *deleted != id);
            self.model.add_snapshot(snapshot.clone());
        }
    }

    /// Imports an image that no driver has made.
    pub fn import_plain_image(&mut self) -> VolumeKey {
        let pool = self.any_pool();
        let image = format!("plain-{}", self.model.next_number());
        let spec = self.model.spec_in(pool, &image);
        self.lab.sh(&format!("rbd create --size 1M --image-feature layering {spec}"));
        let class = Class { layout: Layout::LayeringOnly, ..Class::default() };
        let key =
            self.import_image(Volume::new(String::new(), spec.image, pool, class, Rc::new(vec![0; MIB as usize])));
        self.write(key);
        key
    }

    /// `volume` describes an image that has no record, and gets its ID here.
    fn import_image(&mut self, mut volume: Volume) -> VolumeKey {
        let spec = self.model.spec_in(volume.pool, &volume.image);
        let report = self.repeatable_command(&["import", &spec.to_string()]);
        volume.id = report["id"].as_str().unwrap().to_owned();
        volume.origin = Origin::Imported;
        self.model.add_volume(volume)
    }

    /// Makes an imported volume a plain image, and then imports that image again.
    pub fn undo_import(&mut self) {
        let found = self.find_volume(State::Live, |model, key| {
            let volume = &model[key];
            let is_simple = !volume.class.is_encrypted && volume.copy_in.is_none() && !volume.has_moved();
            volume.origin == Origin::Imported && is_simple
        });
        let key = found.unwrap_or_else(|| self.import_plain_image());
        self.delete_snapshots_of(key);
        if !self.model[key].undo.is_empty() {
            self.forget_reverts(key);
        }
        let spec = self.model.spec(key);
        self.note(format!("undo the import of {key:?}"));
        let (code, out, messages) = self.lab.operate(&["import", &spec.to_string(), "--undo"]);
        assert_eq!(code, 0, "{out}{messages}");
        assert!(self.admin.record(&spec).is_null());
        self.model[key].state = State::Deleted;
        self.check();

        let old = &self.model[key];
        let class = Class { retention: Retention::None, ..old.class };
        let mut volume = Volume::new(String::new(), spec.image, old.pool, class, old.bytes.clone());
        volume.name = old.name.clone();
        let new = self.import_image(volume);
        for other in self.model.all_volumes() {
            if self.model[other].ancestors.contains(&key) {
                self.model[other].ancestors.insert(new);
            }
        }
        self.model.backups.retain(|backup| backup.volume != key);
    }
}
