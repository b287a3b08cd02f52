//! The model: what the pools must hold, as the manual promises it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::path::PathBuf;
use std::rc::Rc;

use super::admin::ImageSpec;
use super::vault_stub::VaultStub;
use crate::support::{MIB, encrypted};

/// All bytes of an image, with any LUKS header.
pub type Bytes = Rc<Vec<u8>>;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct VolumeKey(usize);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct SnapshotKey(usize);

/// It stays the same when the pool is renamed. A pool that is made again gets a new key.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PoolKey(usize);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Layout {
    #[default]
    Default,
    /// With small objects.
    FastDiff,
    LayeringOnly,
    /// A snapshot of such a volume is restored by copying.
    NoLayering,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Retention {
    #[default]
    None,
    /// It ends during the run, so the run never undeletes such a volume.
    Short,
    /// It outlasts the run, so the run must purge such a volume.
    Long,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Class {
    pub layout: Layout,
    pub retention: Retention,
    pub is_encrypted: bool,
}

impl Class {
    pub fn parameters(self) -> Vec<(&'static str, &'static str)> {
        let mut parameters = match self.layout {
            Layout::Default => vec![],
            Layout::FastDiff => {
                vec![("imageFeatures", "layering,exclusive-lock,object-map,fast-diff"), ("objectSize", "131072")]
            }
            Layout::LayeringOnly => vec![("imageFeatures", "layering"), ("objectSize", "1048576")],
            Layout::NoLayering => vec![("imageFeatures", "exclusive-lock")],
        };
        match self.retention {
            Retention::None => {}
            Retention::Short => parameters.push(("retention", "2s")),
            Retention::Long => parameters.push(("retention", "1d")),
        }
        if self.is_encrypted {
            parameters.extend(encrypted(VaultStub::KMS));
        }
        parameters
    }

    /// The bytes at the start of the image that do not count as the volume's size.
    pub fn header_bytes(self) -> usize {
        if self.is_encrypted { 16 * MIB as usize } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Live,
    /// It has been deleted, and can be undeleted.
    Retained,
    /// It cannot be undeleted. Its snapshots may remain.
    Deleted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    Created,
    Imported,
    /// ceph-csi has made the volume, or it has been handed back. Its handle names this pool.
    CephCsi(PoolKey),
}

pub struct Volume {
    pub id: String,
    /// The request name that the volume or its image keeps from being used again.
    pub name: Option<String>,
    pub image: String,
    pub pool: PoolKey,
    pub class: Class,
    pub bytes: Bytes,
    pub passphrase: Option<String>,
    pub state: State,
    pub origin: Origin,
    /// False for a volume of ceph-csi's that no call has named yet. Listings leave such a volume out.
    pub is_adopted: bool,
    /// The volumes that it was cloned from, directly or not. A flatten or a move may have cut the links since.
    pub ancestors: BTreeSet<VolumeKey>,
    /// The pools that the volume has been moved from, or that it was in before an import gave a backup its ID.
    pub former_pools: BTreeSet<PoolKey>,
    /// The pool that holds the copy of an unfinished move.
    pub copy_in: Option<PoolKey>,
    /// The snapshots that would undo its reverts, by name.
    pub undo: Vec<(String, Bytes)>,
}

impl Volume {
    pub fn new(id: String, image: String, pool: PoolKey, class: Class, bytes: Bytes) -> Self {
        Self {
            id,
            name: None,
            image,
            pool,
            class,
            bytes,
            passphrase: None,
            state: State::Live,
            origin: Origin::Created,
            is_adopted: true,
            ancestors: BTreeSet::new(),
            former_pools: BTreeSet::new(),
            copy_in: None,
            undo: Vec::new(),
        }
    }

    pub fn size(&self) -> i64 {
        (self.bytes.len() - self.class.header_bytes()) as i64
    }

    pub fn has_moved(&self) -> bool {
        !self.former_pools.is_empty()
    }

    pub fn has_handle(&self) -> bool {
        matches!(self.origin, Origin::CephCsi(_))
    }
}

#[derive(Clone)]
pub struct Snapshot {
    pub id: String,
    pub name: String,
    pub volume: VolumeKey,
    pub bytes: Bytes,
    /// A snapshot of ceph-csi's is an image of its own, in this pool.
    pub own_image_in: Option<PoolKey>,
    /// As for a volume.
    pub is_adopted: bool,
}

/// The export of one snapshot, or of an idle volume with its snapshots.
#[derive(Clone)]
pub struct Backup {
    pub file: PathBuf,
    pub volume: VolumeKey,
    /// The ID that the volume had at that time.
    pub id: String,
    pub image: String,
    pub bytes: Bytes,
    pub snapshots: Vec<Snapshot>,
    pub undo: Vec<(String, Bytes)>,
}

#[derive(Default)]
pub struct Model {
    /// Deleted volumes stay here, so that their IDs can be used again.
    volumes: Vec<Volume>,
    /// The oldest snapshot comes first.
    pub snapshots: BTreeMap<SnapshotKey, Snapshot>,

    pub deleted_snapshot_ids: Vec<String>,
    pub backups: Vec<Backup>,
    pub pools: BTreeMap<PoolKey, String>,
    last_number: usize,
}

impl Model {
    /// A number that no other key, file or image has.
    pub fn next_number(&mut self) -> usize {
        self.last_number += 1;
        self.last_number
    }

    pub fn add_volume(&mut self, volume: Volume) -> VolumeKey {
        self.volumes.push(volume);
        VolumeKey(self.volumes.len() - 1)
    }

    pub fn add_snapshot(&mut self, snapshot: Snapshot) -> SnapshotKey {
        let key = SnapshotKey(self.next_number());
        self.snapshots.insert(key, snapshot);
        key
    }

    pub fn add_pool(&mut self, name: &str) -> PoolKey {
        let key = PoolKey(self.next_number());
        self.pools.insert(key, name.to_owned());
        key
    }

    pub fn all_volumes(&self) -> Vec<VolumeKey> {
        (0..self.volumes.len()).map(VolumeKey).collect()
    }

    pub fn volumes_in_state(&self, state: State) -> Vec<VolumeKey> {
        self.all_volumes().into_iter().filter(|key| self[*key].state == state).collect()
    }

    pub fn snapshots_of(&self, volume: VolumeKey) -> Vec<SnapshotKey> {
        self.snapshots.keys().copied().filter(|key| self[*key].volume == volume).collect()
    }

    /// Leaves out the snapshots that are images of their own.
    pub fn snapshots_on_image_of(&self, volume: VolumeKey) -> Vec<SnapshotKey> {
        self.snapshots_of(volume).into_iter().filter(|key| self[*key].own_image_in.is_none()).collect()
    }

    pub fn spec(&self, volume: VolumeKey) -> ImageSpec {
        self.spec_in(self[volume].pool, &self[volume].image)
    }

    pub fn spec_in(&self, pool: PoolKey, image: &str) -> ImageSpec {
        ImageSpec { pool: self.pools[&pool].clone(), image: image.to_owned() }
    }

    /// The live volume whose image has that name in the pool.
    pub fn volume_with_image(&self, pool: PoolKey, image: &str) -> Option<VolumeKey> {
        self.volumes_in_state(State::Live).into_iter().find(|key| self[*key].pool == pool && self[*key].image == image)
    }

    pub fn snapshot_size(&self, snapshot: SnapshotKey) -> i64 {
        let snapshot = &self[snapshot];
        (snapshot.bytes.len() - self[snapshot.volume].class.header_bytes()) as i64
    }
}

impl Index<VolumeKey> for Model {
    type Output = Volume;

    fn index(&self, key: VolumeKey) -> &Volume {
        &self.volumes[key.0]
    }
}

impl IndexMut<VolumeKey> for Model {
    fn index_mut(&mut self, key: VolumeKey) -> &mut Volume {
        &mut self.volumes[key.0]
    }
}

impl Index<SnapshotKey> for Model {
    type Output = Snapshot;

    fn index(&self, key: SnapshotKey) -> &Snapshot {
        &self.snapshots[&key]
    }
}

impl IndexMut<SnapshotKey> for Model {
    fn index_mut(&mut self, key: SnapshotKey) -> &mut Snapshot {
        self.snapshots.get_mut(&key).unwrap()
    }
}
