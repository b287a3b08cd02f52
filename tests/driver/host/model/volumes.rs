//! Creates, clones, restores, writes, grows and flattens volumes.

use std::fs;
use std::ops::Range;
use std::rc::Rc;

use super::expected::{Bytes, Class, Layout, PoolKey, Retention, SnapshotKey, State, Volume, VolumeKey};
use super::run::{Run, call_while_aborted};
use crate::support::csi::volume_content_source::{SnapshotSource, Type, VolumeSource};
use crate::support::csi::{ControllerExpandVolumeRequest, CreateVolumeRequest, VolumeContentSource};
use crate::support::*;

const BLOCK: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Empty,
    Volume(VolumeKey),
    Snapshot(SnapshotKey),
}

/// A CreateVolume call, and what its volume must be.
struct Order {
    request: CreateVolumeRequest,
    pool: PoolKey,
    class: Class,
    bytes: Bytes,
    parent: Option<VolumeKey>,
}

impl Run {
    fn order(&mut self, class: Class, source: Source) -> Order {
        let (mut bytes, parent, content) = match source {
            Source::Empty => (vec![0; class.header_bytes() + MIB as usize], None, None),
            Source::Volume(key) => {
                let content = Type::Volume(VolumeSource { volume_id: self.model[key].id.clone() });
                (self.model[key].bytes.to_vec(), Some(key), Some(content))
            }
            Source::Snapshot(key) => {
                let content = Type::Snapshot(SnapshotSource { snapshot_id: self.model[key].id.clone() });
                (self.model[key].bytes.to_vec(), Some(self.model[key].volume), Some(content))
            }
        };
        if self.dice.one_in(4) {
            bytes.resize(bytes.len() + MIB as usize, 0);
        }
        let name = self.free_volume_name();
        let pool = self.any_pool();
        self.note(format!("create {name} in {} from {source:?}, with {class:?}", self.model.pools[&pool]));
        let mut request = self.lab.request(&name, (bytes.len() - class.header_bytes()) as i64, &class.parameters());
        request.parameters.insert("pool".to_owned(), self.model.pools[&pool].clone());
        if content.is_some() {
            request.volume_content_source = Some(VolumeContentSource { r#type: content });
        }
        Order { request, pool, class, bytes: Rc::new(bytes), parent }
    }

    fn place(&mut self, order: Order) -> VolumeKey {
        let name = order.request.name.clone();
        let made = self.send(order.request).volume.unwrap();
        let image = image_of(&made.volume_id).to_owned();
        let mut volume = Volume::new(made.volume_id, image, order.pool, order.class, order.bytes);
        assert_eq!(made.capacity_bytes, volume.size());
        volume.name = Some(name);
        if let Some(parent) = order.parent {
            volume.passphrase = self.model[parent].passphrase.clone();
            volume.ancestors = self.model[parent].ancestors.clone();
            volume.ancestors.insert(parent);
        }
        let key = self.model.add_volume(volume);
        self.note(format!("{key:?} is {}", self.model[key].id));
        self.check_volume(key);
        if order.class.is_encrypted && order.parent.is_none() {
            self.write_luks_header(key);
        }
        key
    }

    /// Does what the first staging would do. The kernel of a test machine may lack dm-crypt.
    fn write_luks_header(&mut self, key: VolumeKey) {
        let passphrase = self.vault.passphrase(&self.model[key].id).expect("Vault has the key of the new volume");
        let file = self.lab.path("luks-header");
        shell(&format!(
            "rm -f {file:?}; truncate -s 17M {file:?}
             printf %s {passphrase} | cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 \
               --offset=32768 --sector-size=512 {} --key-file=- {file:?}
             truncate -s 2M {file:?}",
            luks::LUKS2
        ));
        self.admin.write_file(&self.model.spec(key), &file);
        let header = fs::read(file).unwrap();
        Rc::make_mut(&mut self.model[key].bytes)[..header.len()].copy_from_slice(&header);
        self.model[key].passphrase = Some(passphrase);
    }

    pub fn create(&mut self, class: Class) -> VolumeKey {
        let order = self.order(class, Source::Empty);
        self.place(order)
    }

    /// The retry finds an image that has no record.
    pub fn create_after_kill(&mut self) {
        let class = self.any_class();
        let order = self.order(class, Source::Empty);
        self.kill_call_at("record.write", order.request.clone());
        self.place(order);
    }

    /// The retry finds an image whose record names a key that was never stored.
    pub fn create_after_vault_outage(&mut self) {
        let class = self.any_class_for_copy(true);
        let order = self.order(class, Source::Empty);
        self.vault.refuse_writes(true);
        assert_refused(call_while_aborted(&self.controllers[0], &order.request), Code::Unavailable, "sealed");
        self.vault.refuse_writes(false);
        self.place(order);
    }

    pub fn clone_volume(&mut self, source: VolumeKey) -> VolumeKey {
        let class = self.any_class_for_copy(self.model[source].class.is_encrypted);
        let order = self.order(class, Source::Volume(source));
        self.model[source].is_adopted = true;
        self.place(order)
    }

    pub fn clonable_volume(&mut self) -> VolumeKey {
        self.volume_where(Class::default(), |model, key| model[key].class.layout != Layout::NoLayering)
    }

    fn order_restore(&mut self, snapshot: SnapshotKey) -> Order {
        let class = self.any_class_for_copy(self.model[self.model[snapshot].volume].class.is_encrypted);
        self.model[snapshot].is_adopted = true;
        self.order(class, Source::Snapshot(snapshot))
    }

    pub fn restore(&mut self, snapshot: SnapshotKey) -> VolumeKey {
        let order = self.order_restore(snapshot);
        self.place(order)
    }

    /// A snapshot that RBD cannot clone, so that a restore copies it.
    pub fn unclonable_snapshot(&mut self, is_encrypted: bool) -> SnapshotKey {
        let class = Class { layout: Layout::NoLayering, is_encrypted, ..Class::default() };
        let volume = self.volume_where(class, |model, key| model[key].class == class);
        self.snapshot_on_image_of(volume)
    }

    pub fn resume_killed_copy(&mut self) {
        let snapshot = self.unclonable_snapshot(false);
        let order = self.order_restore(snapshot);
        self.kill_call_at("restore.copy_at_0", order.request.clone());
        self.check();
        self.place(order);
    }

    pub fn lose_source_of_killed_copy(&mut self) {
        let snapshot = self.unclonable_snapshot(false);
        let order = self.order_restore(snapshot);
        self.kill_call_at("restore.copy_at_0", order.request.clone());
        self.delete_snapshot(snapshot);
        assert_refused(call_while_aborted(&self.controllers[0], &order.request), Code::NotFound, "was deleted");
    }

    /// Chooses a range of the volume, and fills that range in the model.
    fn fill_in_model(&mut self, key: VolumeKey, byte: u8) -> Range<usize> {
        let blocks = self.model[key].size() as usize / BLOCK;
        let first = self.dice.below(blocks);
        let count = (1 + self.dice.below(96)).min(blocks - first);
        let start = self.model[key].class.header_bytes() + first * BLOCK;
        let range = start..start + count * BLOCK;
        self.note(format!("fill {range:?} of {key:?} with {byte}"));
        Rc::make_mut(&mut self.model[key].bytes)[range.clone()].fill(byte);
        range
    }

    /// Discards one range and writes two ranges, through librbd.
    pub fn write(&mut self, key: VolumeKey) {
        for byte in [0, 1 + self.dice.below(255) as u8, 1 + self.dice.below(255) as u8] {
            let range = self.fill_in_model(key, byte);
            self.admin.fill(&self.model.spec(key), &range, byte);
        }
    }

    /// Stages the volume as raw block, and reads and writes it as a workload does.
    pub fn write_through_node(&mut self) {
        let key = self.volume_where(Class::default(), |model, key| !model[key].class.is_encrypted);
        let id = self.model[key].id.clone();
        let spot = self.lab.spot("workload");
        retry(|| self.controllers[0].stage(&id, &spot, &block(Mode::SingleNodeWriter)));
        self.model[key].is_adopted = true;
        let device = spot.staging.join(&id);
        let expected = &self.model[key].bytes;
        super::checks::assert_same_bytes("the device", &read_device(&device, 0, expected.len()), expected);
        let byte = 1 + self.dice.below(255) as u8;
        let range = self.fill_in_model(key, byte);
        write_device(&device, range.start as i64, &vec![byte; range.len()]).unwrap();
        self.controllers[0].take_down(&id, &spot);
    }

    pub fn grow(&mut self, key: VolumeKey) {
        self.note(format!("grow {key:?}"));
        let size = self.model[key].size() + MIB;
        let volume_id = self.model[key].id.clone();
        let request = ControllerExpandVolumeRequest { volume_id, capacity_range: range(size, 0), ..Default::default() };
        assert_eq!(self.send(request).capacity_bytes, size);
        let volume = &mut self.model[key];
        Rc::make_mut(&mut volume.bytes).resize(volume.class.header_bytes() + size as usize, 0);
        volume.is_adopted = true;
    }

    pub fn flatten(&mut self) {
        let found = self.find_volume(State::Live, |model, key| {
            let mut family = model.all_volumes();
            family.retain(|other| *other == key || model[*other].ancestors.contains(&key));
            // The manual names two obstacles: a clone of ceph-csi's, and a clone that is retained in the trash.
            let is_obstacle = |other: &VolumeKey| {
                let volume = &model[*other];
                let is_in_trash = volume.state != State::Live || volume.has_moved();
                volume.has_handle() || (is_in_trash && volume.class.retention == Retention::Long)
            };
            !model[key].ancestors.is_empty() && !family.iter().any(is_obstacle)
        });
        let key = found.unwrap_or_else(|| {
            let source = self.clonable_volume();
            self.clone_volume(source)
        });
        let id = self.model[key].id.clone();
        self.repeatable_command(&["flatten", &id]);
        assert!(!self.admin.has_parent(&self.model.spec(key)), "{key:?} is still a clone");
    }
}
