//! What records say of a move: where a volume is at home, and which two images it is passing between.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ceph::{ImageId, Pool};
use crate::error::{Result, error};
use crate::id::{ClusterId, Namespace, PoolNumber};
use crate::session::Session;
use crate::store::locks::MoveLock;
use crate::store::markers::pool_marks;
use crate::store::volume::image::VolumeImage;
use crate::store::volume::record::{StoredState, encode};
use crate::store::volume::side_key::{SideKey, SideValue};

/// On a volume that is being moved, names its copy. RBD neither clones nor mirrors it.
pub const MOVE_KEY: &str = ".rbd-csi/move";

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Home {
    #[serde(rename = "clusterID")]
    cluster: String,
    pool: String,
    pool_number: u32,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    rados_namespace: String,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// One image, whatever it is called.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    pub home: Home,
    image_id: String,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// The image is a move's copy, and not yet the volume.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Arrival {
    pub from: Place,
    /// The snapshots that have been copied, each with its number in the source.
    #[serde(default)]
    pub snapshots: BTreeMap<String, u64>,
    /// The source's snapshot that the copy is equal to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub synced: Option<u64>,
    /// The state that it is to have. It is set once the copy has all of an idle source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::store) state: Option<StoredState>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// The image is no longer the volume. Writing this is what decides a move.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Departure {
    pub to: Place,
    /// The copy can be found without this image, which may then be removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub landed: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// The value of [`MOVE_KEY`].
#[derive(Deserialize, Serialize)]
struct MoveInProgress {
    image: String,
    to: Home,
}

impl SideValue for Home {
    const KEY: &'static str = MOVE_KEY;

    fn decode(bytes: &[u8]) -> serde_json::Result<(ImageId, Self)> {
        let stored: MoveInProgress = serde_json::from_slice(bytes)?;
        Ok((ImageId::new(&stored.image), stored.to))
    }

    fn encode(&self, image: &ImageId) -> Result<Vec<u8>> {
        encode(&MoveInProgress { image: image.to_string(), to: self.clone() })
    }
}

impl Home {
    pub fn of(pool: &Pool) -> Self {
        Self {
            cluster: pool.cluster().id().to_string(),
            pool: pool.name().to_owned(),
            pool_number: pool.number().0,
            rados_namespace: pool.namespace().to_string(),
            unknown: Map::new(),
        }
    }

    /// As with an ID, the name survives a failover and the number a rename.
    pub fn is(&self, pool: &Pool) -> bool {
        self.cluster().is_ok_and(|cluster| pool.cluster().answers_to(&cluster))
            && self.rados_namespace == pool.namespace().as_str()
            && (self.pool == pool.name() || self.pool_number == pool.number().0)
    }

    pub fn cluster(&self) -> Result<ClusterId> {
        ClusterId::new(&self.cluster)
    }

    pub fn pool_number(&self) -> PoolNumber {
        PoolNumber(self.pool_number)
    }

    pub fn namespace(&self) -> Result<Namespace> {
        Namespace::new(&self.rados_namespace)
    }

    /// `None` if the pool has been deleted.
    pub fn open(&self, session: &Session) -> Result<Option<Pool>> {
        let session = session.in_cluster(&self.cluster()?)?.within(&self.namespace()?);
        session.pool_numbered(self.pool_number())
    }

    /// Where volumes have gone from this pool.
    pub fn departures_from(pool: &Pool) -> Result<Vec<Self>> {
        let damaged = |cause| error!(Precondition, "a sign of a move in pool {pool} is damaged: {cause}");
        pool_marks::forwarding_markers(pool)?.iter().map(|text| serde_json::from_slice(text).map_err(damaged)).collect()
    }

    pub fn mark_departure_from(&self, pool: &Pool) -> Result<()> {
        Ok(pool_marks::add_forwarding_marker(pool, &String::from_utf8_lossy(&encode(self)?))?)
    }

    /// Writes the forwarding marker in each of the pools.
    pub fn mark_departure_from_all(&self, pools: &[Pool]) -> Result<()> {
        for pool in pools {
            self.mark_departure_from(pool)?;
        }
        Ok(())
    }

    /// Where a move that is under way, or was left, has its copy.
    pub fn awaiting(image: &VolumeImage) -> Option<Self> {
        SideKey::<Self>::from_header(image).value().unwrap_or(None)
    }

    /// Removes the note of a move that has been given up. It fails if the note has changed since `image` was read.
    pub fn clear_awaiting_if_unchanged(image: &VolumeImage) -> Result<()> {
        let Some(note) = image.header.metadata.get(MOVE_KEY) else { return Ok(()) };
        image.swap_metadata((MOVE_KEY, note), &[(MOVE_KEY.to_owned(), None)].into())
    }

    /// Records on the source image where the volume is being moved to. `None` removes the entry.
    pub fn set_awaiting(_source_lock: &MoveLock, image: &VolumeImage, to: Option<Self>) -> Result<()> {
        SideKey::read(image)?.write(to.as_ref())
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pool {} of cluster \"{}\"", self.pool, self.cluster)
    }
}

impl Arrival {
    /// Whether the target image has all data of a source that was a live volume.
    pub fn is_complete_copy_of_live_volume(&self) -> bool {
        self.state == Some(StoredState::Live)
    }
}

impl Place {
    pub fn of(image: &VolumeImage) -> Self {
        Self { home: Home::of(&image.pool), image_id: image.image_id.to_string(), unknown: Map::new() }
    }

    pub fn image_id(&self) -> ImageId {
        ImageId::new(&self.image_id)
    }
}
