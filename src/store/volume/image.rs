//! An image with its record, as last read, and compare-and-set changes to it.

use std::fmt;

use rustix::io::Errno;

use super::record::{CLUSTER_NAME_KEY, Contents, RECORD_KEY, Record, decode};
use super::repair::REPAIR_KEY;
use super::{formatting, journaled, torn_copy};
use crate::ceph::{Absent, CephError, Features, Header, Image, ImageId, MetadataChanges, Mirroring, Pool, SiteState};
use crate::error::{Result, bail, ensure, error};
use crate::fail_point;
use crate::id::ImageName;
use crate::kms::Encryption;
use crate::params::OWNER_KEYS;
use crate::progress::step;
use crate::store::State;
use crate::store::migration::location::{Arrival, Departure, MOVE_KEY};
use crate::store::nodes::attachments;
use crate::store::snapshot::chain;

/// The metadata that is read with every header.
const KEYS: [&str; 9] = [
    RECORD_KEY,
    formatting::KEY,
    REPAIR_KEY,
    attachments::KEY,
    MOVE_KEY,
    CLUSTER_NAME_KEY,
    OWNER_KEYS[0],
    OWNER_KEYS[1],
    OWNER_KEYS[2],
];

/// How a compare-and-set has ended.
#[derive(Clone, Copy, Eq, PartialEq)]
#[must_use]
pub enum Swap {
    Applied,
    /// The key had another value. What was proved about the old one says nothing about it.
    Outdated,
}

/// What a name stands for in a pool.
pub enum Entry {
    Absent,
    /// A name whose creation or removal was cut short, and that cannot be opened.
    Headless,
    Image(Box<VolumeImage>),
}

#[derive(Clone)]
pub struct VolumeImage {
    pub pool: Pool,
    pub name: ImageName,
    pub image_id: ImageId,
    pub header: Header,
    pub record: Option<Record>,
}

impl Entry {
    pub fn read(pool: &Pool, name: &ImageName) -> Result<Self> {
        step(format_args!("reading the record of {pool}/{name}"));
        let Some(id) = pool.image_id(name)? else { return Ok(Self::Absent) };
        Ok(VolumeImage::read(pool, name, id)?.map_or(Self::Headless, |image| Self::Image(Box::new(image))))
    }

    pub fn into_image(self) -> Option<VolumeImage> {
        match self {
            Self::Image(image) => Some(*image),
            Self::Absent | Self::Headless => None,
        }
    }
}

impl VolumeImage {
    pub fn read(pool: &Pool, name: &ImageName, image_id: ImageId) -> Result<Option<Self>> {
        pool.header(&image_id, &KEYS)?.map(|header| Self::new(pool, name, image_id, header)).transpose()
    }

    /// Under the name that it has now. `None` if it is in the trash too.
    pub fn numbered(pool: &Pool, id: &ImageId) -> Result<Option<Self>> {
        let Some(name) = pool.image_name(id).if_present()?.flatten() else { return Ok(None) };
        Self::read(pool, &ImageName::new(&name)?, id.clone())
    }

    fn new(pool: &Pool, name: &ImageName, image_id: ImageId, header: Header) -> Result<Self> {
        let record = Record::decode(value_of(&header, RECORD_KEY), name)?;
        Ok(Self { pool: pool.clone(), name: name.clone(), image_id, header, record })
    }

    /// For names from a listing, which may have become those of tombstones since.
    pub fn read_listed(pool: &Pool, images: &[(ImageName, ImageId)]) -> Vec<Result<Option<Self>>> {
        let read = |((name, id), header): (&(ImageName, ImageId), Result<Option<Header>, CephError>)| match header?
            .map(|header| Self::new(pool, name, id.clone(), header))
            .transpose()?
        {
            Some(image) if image.record.is_none() && !value_of(&image.header, RECORD_KEY).is_empty() => {
                let present = pool.image_name(id)?.and_then(|name| ImageName::new(&name).ok());
                present.map_or(Ok(None), |name| Self::read(pool, &name, id.clone()))
            }
            other => Ok(other),
        };
        images.iter().zip(pool.headers(images.iter().map(|(_, id)| id), &KEYS)).map(read).collect()
    }

    /// The image as it is now, if its name is still its own and the volume has not left it.
    pub fn reread(&self) -> Result<Option<Self>> {
        Ok(Entry::read(&self.pool, &self.name)?
            .into_image()
            .filter(|now| now.image_id == self.image_id && now.departure().is_none()))
    }

    pub fn state(&self) -> State {
        match &self.record {
            Some(record) => record.state(),
            None => State::Unrecorded,
        }
    }

    /// A delete under way may yet turn back, so this is not "not found".
    pub fn ensure_not_deleted(&self) -> Result<()> {
        ensure!(self.record.is_none() || self.state().is_live(), Busy, "{self} is being deleted");
        Ok(())
    }

    /// For whoever is about to read its data, which a revert that has not ended leaves partly old and partly new.
    pub fn ensure_whole(&self) -> Result<()> {
        self.ensure_not_deleted()?;
        torn_copy::ensure_not_torn(self)?;
        let Some(revert) = self.record.as_ref().and_then(|record| record.revert.as_ref()) else { return Ok(()) };
        bail!(Busy, "{self} is being reverted to {}; if `rbd-csi revert` is not running, run it again", revert.to)
    }

    pub fn arrival(&self) -> Option<&Arrival> {
        self.record.as_ref()?.arrival.as_ref()
    }

    pub fn departure(&self) -> Option<&Departure> {
        self.record.as_ref()?.departure.as_ref()
    }

    pub fn has_moved(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.home.is_some())
    }

    /// Whether the record was written for this very image, and has not come with a copy. `None` if it does not say.
    pub fn is_original(&self) -> Option<bool> {
        Some(self.record.as_ref()?.image_id.as_ref()? == self.image_id.as_str())
    }

    /// Whether its record says that the volume is another image: before a move, after it, or in another pool.
    pub fn is_away(&self) -> bool {
        let home = self.record.as_ref().and_then(|record| record.home.as_ref());
        self.arrival().is_some() || self.departure().is_some() || home.is_some_and(|home| !home.is(&self.pool))
    }

    /// One of the names that the orchestrator has for it: of [`OWNER_KEYS`], or [`CLUSTER_NAME_KEY`].
    pub fn label(&self, key: &str) -> Option<String> {
        Some(value_of(&self.header, key))
            .filter(|name| !name.is_empty())
            .map(|name| String::from_utf8_lossy(name).into_owned())
    }

    /// `NAMESPACE/NAME`
    pub fn claim(&self) -> Option<String> {
        Some(format!("{}/{}", self.label(OWNER_KEYS[1])?, self.label(OWNER_KEYS[0])?))
    }

    /// The record that it has from an image that it was copied, cloned or renamed from.
    pub fn foreign_record(&self) -> Result<Option<Record>> {
        if self.record.is_some() { Ok(None) } else { decode(value_of(&self.header, RECORD_KEY), self) }
    }

    pub fn own_record(&self) -> Result<&Record> {
        self.record.as_ref().ok_or_else(|| {
            error!(Precondition, "{self} holds data but has no record, so nothing proves that it is this volume")
        })
    }

    /// What the image is known to hold. It is `None` if neither a record nor a marker says so.
    pub fn contents(&self) -> Option<Contents> {
        if let Some(record) = &self.record {
            return Some(record.contents);
        }
        if formatting::has_marker(self) { Some(Contents::Formatting) } else { None }
    }

    /// Replaces one of the keys that were read with the header, unless the key has changed since.
    pub(in crate::store) fn try_swap_key(
        &mut self,
        key: &str,
        value: Option<Vec<u8>>,
        mut changes: MetadataChanges,
    ) -> Result<Swap> {
        changes.insert(key.to_owned(), value);
        let outcome = self.try_swap_metadata((key, value_of(&self.header, key)), &changes)?;
        if outcome == Swap::Applied {
            for (key, value) in changes.into_iter().filter(|(key, _)| KEYS.contains(&key.as_str())) {
                self.header.metadata.insert(key, value.unwrap_or_default());
            }
        }
        Ok(outcome)
    }

    /// Applies `changes` if `guard` still has the given value, in a way that the image's mirrors learn of.
    pub(in crate::store) fn swap_metadata(&self, guard: (&str, &[u8]), changes: &MetadataChanges) -> Result<()> {
        self.ensure_applied(self.try_swap_metadata(guard, changes)?)
    }

    pub(in crate::store) fn try_swap_metadata(&self, guard: (&str, &[u8]), changes: &MetadataChanges) -> Result<Swap> {
        if journaled::is_needed(self, changes) {
            journaled::swap(self, guard, changes)
        } else {
            self.swap_in_header(guard, changes)
        }
    }

    /// For a key that starts with `.rbd`, which no mirror carries, and whose writers hold a lock. `None` removes the key.
    pub fn set_site_local_metadata(&self, key: &str, value: Option<Vec<u8>>) -> Result<()> {
        let old = self.metadata(key)?;
        if old == value.as_deref().unwrap_or_default() {
            return Ok(());
        }
        self.swap_metadata((key, &old), &[(key.to_owned(), value)].into())
    }

    /// One step, which no journal sees.
    pub fn swap_in_header(&self, guard: (&str, &[u8]), changes: &MetadataChanges) -> Result<Swap> {
        match self.pool.swap_metadata(&self.image_id, guard, changes) {
            Ok(()) => Ok(Swap::Applied),
            Err(cause) if matches!(cause.errno, Errno::CANCELED | Errno::NOENT) => Ok(Swap::Outdated),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn ensure_applied(&self, outcome: Swap) -> Result<()> {
        ensure!(outcome == Swap::Applied, Busy, "another process has just changed {self}; retry");
        Ok(())
    }

    /// As it is now. Empty if the key is unset.
    pub fn metadata(&self, key: &str) -> Result<Vec<u8>> {
        Ok(self
            .pool
            .header(&self.image_id, &[key])?
            .and_then(|mut header| header.metadata.remove(key))
            .unwrap_or_default())
    }

    pub fn peek(&self) -> Result<Image> {
        fail_point::named("image.open");
        step(format_args!("opening {self}"));
        match Image::peek(&self.pool, &self.image_id) {
            Err(cause) if cause.errno == Errno::NOENT && chain::is_queued_for_flatten(self)? => {
                self.pool.drop_dangling_parent(&self.image_id)?;
                Ok(Image::peek(&self.pool, &self.image_id)?)
            }
            opened => Ok(opened?),
        }
    }

    /// Whether it has no snapshot, mirror, group, journal or migration, which spares opening it to look at those.
    pub fn is_bare(&self) -> Result<bool> {
        let is_special = self.header.in_group
            || [Features::JOURNALING, Features::MIGRATING]
                .into_iter()
                .any(|feature| self.header.features.contains(feature));
        Ok(!is_special && !self.pool.has_snapshots(&self.image_id)? && !self.pool.is_mirrored(&self.image_id)?)
    }

    /// For changes, which a mirror's secondary copy must not get.
    pub fn ensure_not_secondary(&self, opened: &Image) -> Result<()> {
        ensure!(
            opened.mirroring()? != Mirroring::Secondary,
            Precondition,
            "{self} is the secondary copy of a mirrored image; do this on the primary site"
        );
        Ok(())
    }

    /// Call it after librbd has refused a change with EROFS. It fails if a retry can succeed.
    pub fn ensure_refusal_will_last(&self) -> Result<()> {
        ensure!(
            self.pool.has_answering_lock_owner(&self.image_id)? || self.peek()?.mirroring()? == Mirroring::Secondary,
            Busy,
            "the owner of the exclusive lock of {self} has stopped answering; retry"
        );
        Ok(())
    }

    /// For deletes. A copy that rbd-mirror keeps up to date follows its primary, so there is
    /// nothing to do here. Any other secondary would never go, and is an error.
    pub fn is_left_to_primary(&self, opened: &Image) -> Result<bool> {
        if opened.mirroring()? != Mirroring::Secondary {
            return Ok(false);
        }
        if opened.mirror_reports()?.local.state != SiteState::Replaying {
            self.ensure_not_secondary(opened)?;
        }
        tracing::info!("{self} is a secondary copy, and is left to its primary");
        Ok(true)
    }

    /// For mapping.
    pub fn ensure_usable_here(&self, opened: &Image) -> Result<()> {
        ensure!(
            opened.mirroring()? != Mirroring::Secondary,
            Precondition,
            "{self} is the secondary copy of a mirrored image; promote it first"
        );
        Ok(())
    }

    pub fn encryption(&self) -> Option<&Encryption> {
        self.record.as_ref()?.encryption.as_ref()
    }

    /// A copy that was made by hand has its source's LUKS header, and shares that one's keys.
    pub fn inherited_encryption(&self) -> Result<Option<Encryption>> {
        Ok(self
            .foreign_record()?
            .and_then(|record| record.encryption)
            .map(|encryption| Encryption { shared: true, ..encryption }))
    }

    /// The volume's size, as its user knows it.
    pub fn capacity(&self) -> u64 {
        capacity_of(self.header.size, self.encryption())
    }

    /// A copy in a pool that its ID does not lead to is not the volume. A moved volume's ID leads to its home.
    pub fn is_where_its_id_leads(&self) -> bool {
        if self.is_away() || self.has_moved() {
            return !self.is_away();
        }
        self.record.as_ref().is_some_and(|Record { id, .. }| {
            self.pool.cluster().answers_to(&id.cluster)
                && id.token.matches_namespace(self.pool.namespace())
                && (id.token.matches_pool(self.pool.name()) || id.token.pool_number == self.pool.number())
        })
    }
}

impl fmt::Display for VolumeImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "image {}/{}", self.pool, self.name)
    }
}

fn value_of<'a>(header: &'a Header, key: &str) -> &'a [u8] {
    header.metadata.get(key).map_or(&[], Vec::as_slice)
}

pub fn capacity_of(image_bytes: u64, encryption: Option<&Encryption>) -> u64 {
    image_bytes.saturating_sub(encryption.map_or(0, |encryption| encryption.header_bytes))
}
