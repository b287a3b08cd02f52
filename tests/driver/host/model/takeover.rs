//! Makes volumes and snapshots as ceph-csi does, adopts them, and hands volumes back.

use std::fs;
use std::rc::Rc;

use serde_json::{Value, json};

use super::expected::{Class, Layout, Model, Origin, PoolKey, Snapshot, SnapshotKey, State, Volume, VolumeKey};
use super::run::Run;
use crate::support::*;

const DRIVER: &str = "stateless.rbd.csi";

/// ceph-csi looks for an image only in the pool that its handle names.
fn has_left_its_pool(model: &Model, key: VolumeKey) -> bool {
    let Origin::CephCsi(pool) = model[key].origin else { return false };
    let mut pools = Vec::from_iter(model.snapshots_of(key).into_iter().filter_map(|key| model[key].own_image_in));
    if model[key].state == State::Live || !model.snapshots_on_image_of(key).is_empty() {
        pools.push(model[key].pool);
    }
    pools.iter().any(|other| *other != pool)
}

/// ceph-csi's journal has one entry for each name in a pool.
fn shares_a_name(model: &Model, key: VolumeKey) -> bool {
    let is_namesake = |other: &VolumeKey| *other != key && model[*other].name == model[key].name;
    let has_namesake =
        |own: &SnapshotKey| model.snapshots.values().filter(|other| other.name == model[*own].name).count() > 1;
    (model[key].name.is_some() && model.volumes_in_state(State::Live).iter().any(is_namesake))
        || model.snapshots_of(key).iter().any(has_namesake)
}

impl Run {
    fn as_made(&self, key: VolumeKey) -> Made {
        let volume = &self.model[key];
        Made { id: volume.id.clone(), image: volume.image.clone(), context: strings(&[("imageName", &volume.image)]) }
    }

    fn ceph_csi_volume_in(&mut self, pool: PoolKey, source: Option<VolumeKey>) -> VolumeKey {
        let name = self.free_volume_name();
        let bytes = match source {
            Some(source) => self.model[source].bytes.clone(),
            None => Rc::new(vec![0; MIB as usize]),
        };
        let parent = source.map(|source| self.as_made(source));
        let made = self.lab.in_pool(&self.model.pools[&pool], |lab| {
            CephCsi::imitation(lab).volume(&name, bytes.len() as i64, &[], parent.as_ref())
        });
        let class = Class { layout: Layout::LayeringOnly, ..Class::default() };
        let mut volume = Volume::new(made.id, made.image, pool, class, bytes);
        volume.name = Some(name.clone());
        volume.origin = Origin::CephCsi(pool);
        volume.is_adopted = false;
        volume.ancestors.extend(source);
        let key = self.model.add_volume(volume);
        self.note(format!("ceph-csi makes {name} from {source:?}; {key:?} is {}", self.model[key].id));
        self.write(key);
        key
    }

    /// A new volume that ceph-csi has made, and that has no record yet.
    pub fn ceph_csi_volume(&mut self) -> VolumeKey {
        let pool = self.any_pool();
        self.ceph_csi_volume_in(pool, None)
    }

    fn unadopted_volume(&mut self) -> VolumeKey {
        match self.find_volume(State::Live, |model, key| !model[key].is_adopted) {
            Some(key) => key,
            None => self.ceph_csi_volume(),
        }
    }

    /// ceph-csi makes a clone through a temporary image, which must go with the clone.
    pub fn ceph_csi_clone(&mut self) -> VolumeKey {
        let source = self.unadopted_volume();
        self.ceph_csi_volume_in(self.model[source].pool, Some(source))
    }

    pub fn ceph_csi_snapshot(&mut self) -> SnapshotKey {
        let volume = self.unadopted_volume();
        let name = self.free_snapshot_name();
        let (pool, source) = (self.model[volume].pool, self.as_made(volume));
        let made = self.lab.in_pool(&self.model.pools[&pool], |lab| CephCsi::imitation(lab).snapshot(&name, &source));
        let bytes = self.model[volume].bytes.clone();
        let key = self.model.add_snapshot(Snapshot {
            id: made.id,
            name,
            volume,
            bytes,
            own_image_in: Some(pool),
            is_adopted: false,
        });
        self.note(format!("ceph-csi takes a snapshot of {volume:?}; {key:?} is {}", self.model[key].id));
        self.write(volume);
        key
    }

    /// A listing by source volume adopts the volume and its snapshots.
    pub fn adopt(&mut self, key: VolumeKey) {
        self.list_snapshots(&self.model[key].id);
        self.model[key].is_adopted = true;
        for snapshot in self.model.snapshots_of(key) {
            self.model[snapshot].is_adopted = true;
        }
    }

    /// A live volume that ceph-csi could serve, after the cures that the manual names.
    pub fn volume_for_hand_back(&mut self, is_encrypted: bool) -> VolumeKey {
        let class = Class { is_encrypted, ..Class::default() };
        let key = self.volume_where(class, |model, key| {
            let volume = &model[key];
            // This makes at least one volume of each run get its first handle.
            if is_encrypted && volume.has_handle() {
                return false;
            }
            volume.class.is_encrypted == is_encrypted
                && volume.class.layout != Layout::NoLayering
                && !has_left_its_pool(model, key)
                && !shares_a_name(model, key)
        });
        if self.model[key].copy_in.is_some() {
            self.cancel_move(key);
        }
        if !self.model[key].undo.is_empty() {
            self.forget_reverts(key);
        }
        self.snapshot_on_image_of(key);
        self.adopt(key);
        key
    }

    /// Hands back the snapshots of a deleted volume.
    pub fn hand_back_tombstone(&mut self) {
        let key = self.new_volume_with_data(Class::default());
        let snapshot = self.snapshot(key);
        self.delete(key);
        self.hand_back(key);
        let described = self.controllers[0].get_snapshot(&self.model[snapshot].id).unwrap();
        self.model[key].id = described.source_volume_id;
    }

    /// The driver goes on to serve the new handles, as it does after another takeover.
    pub fn hand_back(&mut self, key: VolumeKey) {
        let pool = self.model[key].pool;
        let snapshots = self.model.snapshots_on_image_of(key);
        let mut items = Vec::new();
        if self.model[key].state == State::Live {
            let spec = json!({"csi": {"driver": DRIVER, "volumeHandle": self.model[key].id}});
            items.push(json!({"kind": "PersistentVolume", "metadata": {"name": "volume"}, "spec": spec}));
        }
        for snapshot in &snapshots {
            let Snapshot { id, name, .. } = &self.model[*snapshot];
            let spec = json!({"driver": DRIVER, "source": {"snapshotHandle": id}});
            items.push(json!({"kind": "VolumeSnapshotContent", "metadata": {"name": name}, "spec": spec}));
        }
        let replacements = self.run_hand_back(pool, &items);
        let replacement = |name: &str| replacements.iter().find(|item| item["metadata"]["name"] == name);

        if self.model[key].state == State::Live && !self.model[key].has_handle() {
            let csi = &replacement("volume").expect("the volume has a new PV")["spec"]["csi"];
            self.model[key].id = csi["volumeHandle"].as_str().unwrap().to_owned();
            self.model[key].image = csi["volumeAttributes"]["imageName"].as_str().unwrap().to_owned();
        }
        self.model[key].origin = Origin::CephCsi(pool);
        for snapshot in snapshots {
            let content = replacement(&self.model[snapshot].name).expect("the snapshot has a new content");
            self.model[snapshot].id = content["spec"]["source"]["snapshotHandle"].as_str().unwrap().to_owned();
            self.model[snapshot].own_image_in = Some(pool);
        }
    }

    /// Returns the objects that replace `items`.
    fn run_hand_back(&mut self, pool: PoolKey, items: &[Value]) -> Vec<Value> {
        let file = self.lab.path("objects");
        fs::write(&file, json!({"items": items}).to_string()).unwrap();
        let name = self.model.pools[&pool].clone();
        self.note(format!("hand back {}", json!(items)));
        let arguments = ["hand-back", "--secret=ceph/user", "--pool", &name, "--objects", &text(&file)];
        let mut list = Value::Null;
        eventually("the hand-back succeeds", || {
            let (code, out, messages) = self.lab.operate(&arguments);
            assert!(code == 0 || code == 3, "the hand-back ended with {code}: {out}{messages}");
            list = serde_json::from_str(&out).unwrap();
            // The command also names the other images of the pool that ceph-csi could not find.
            let is_about_other_image = |line: &str| line.contains("it has been moved");
            let is_done = messages.lines().filter(|line| line.starts_with("Blocker")).all(is_about_other_image);
            if !is_done {
                println!("{messages}");
            }
            is_done
        });
        list["items"].as_array().unwrap().clone()
    }
}
