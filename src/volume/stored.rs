//! An image with its record, as last read, and compare-and-set changes to it.

use std::fmt;

use rustix::io::Errno;

use super::parameters::{Class, Placement};
use super::record::{Contents, RECORD_KEY, Record, State, decode, encode};
use super::repair::REPAIR_KEY;
use super::{Volume, attendance};
use crate::ceph::{CephError, Features, Header, Image, ImageId, MetadataChanges, Mirroring, Pool, SiteState};
use crate::error::{Result, bail, ensure, error};
use crate::id::ImageName;
use crate::progress::step;

/// On an image with no record, holds the image's ID while the first mkfs runs.
const FORMATTING_KEY: &str = "rbd-csi/formatting";
/// The metadata that is read with every header.
const KEYS: [&str; 4] = [RECORD_KEY, FORMATTING_KEY, REPAIR_KEY, attendance::KEY];

/// What a name stands for in a pool.
pub enum Entry {
    Absent,
    /// A name whose creation or removal was cut short, and that cannot be opened.
    Headless,
    Image(Box<Stored>),
}

#[derive(Clone)]
pub struct Stored {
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
        Ok(Stored::read(pool, name, id)?.map_or(Self::Headless, |stored| Self::Image(Box::new(stored))))
    }

    pub fn into_image(self) -> Option<Stored> {
        match self {
            Self::Image(stored) => Some(*stored),
            Self::Absent | Self::Headless => None,
        }
    }
}

impl Stored {
    pub fn read(pool: &Pool, name: &ImageName, image_id: ImageId) -> Result<Option<Self>> {
        pool.header(&image_id, &KEYS)?.map(|header| Self::new(pool, name, image_id, header)).transpose()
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
            Some(stored) if stored.record.is_none() && !value_of(&stored.header, RECORD_KEY).is_empty() => {
                let present = pool.image_name(id)?.and_then(|name| ImageName::new(&name).ok());
                present.map_or(Ok(None), |name| Self::read(pool, &name, id.clone()))
            }
            other => Ok(other),
        };
        images.iter().zip(pool.headers(images.iter().map(|(_, id)| id), &KEYS)).map(read).collect()
    }

    /// The image as it is now, if its name is still its own.
    pub fn reread(&self) -> Result<Option<Self>> {
        Ok(Entry::read(&self.pool, &self.name)?.into_image().filter(|now| now.image_id == self.image_id))
    }

    pub fn state(&self) -> Option<State> {
        self.record.as_ref().map(|record| record.state)
    }

    /// A delete under way may yet turn back, so this is not "not found".
    pub fn ensure_not_deleted(&self) -> Result<()> {
        ensure!(self.state().is_none_or(|state| state == State::Live), Busy, "{self} is being deleted");
        Ok(())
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

    /// Replaces the record, unless it has changed since it was read.
    pub fn commit(&mut self, record: Record) -> Result<()> {
        self.commit_with(record, MetadataChanges::new())
    }

    /// Changes other metadata in the same step.
    pub fn commit_with(&mut self, record: Record, others: MetadataChanges) -> Result<()> {
        step(format_args!("writing the record of {self}"));
        self.swap(RECORD_KEY, Some(encode(&record)?), others)?;
        self.record = Some(record);
        Ok(())
    }

    pub fn set_state(&mut self, state: State) -> Result<()> {
        match &self.record {
            Some(record) if record.state == state => Ok(()),
            Some(record) => self.commit(Record { state, ..record.clone() }),
            None => bail!(Internal, "{self} has no record"),
        }
    }

    /// `None` if nothing is on record.
    pub fn contents(&self) -> Option<Contents> {
        let formatting = value_of(&self.header, FORMATTING_KEY) == self.image_id.as_str().as_bytes();
        self.record.as_ref().map(|record| record.contents).or(formatting.then_some(Contents::Formatting))
    }

    pub fn set_contents(&mut self, contents: Contents) -> Result<()> {
        match (&self.record, self.contents(), contents) {
            (_, Some(present), _) if present == contents => Ok(()),
            (Some(record), ..) => self.commit(Record { contents, ..record.clone() }),
            (None, _, Contents::Formatting) => {
                self.swap(FORMATTING_KEY, Some(self.image_id.as_str().into()), MetadataChanges::new())
            }
            (None, Some(_), _) => self.swap(FORMATTING_KEY, None, MetadataChanges::new()),
            (None, None, _) => Ok(()),
        }
    }

    fn swap(&mut self, key: &str, value: Option<Vec<u8>>, mut changes: MetadataChanges) -> Result<()> {
        changes.insert(key.to_owned(), value.clone());
        self.swap_metadata((key, value_of(&self.header, key)), &changes)?;
        self.header.metadata.insert(key.to_owned(), value.unwrap_or_default());
        Ok(())
    }

    pub fn swap_metadata(&self, guard: (&str, &[u8]), changes: &MetadataChanges) -> Result<()> {
        self.pool.swap_metadata(&self.image_id, guard, changes).map_err(|cause| match cause.errno {
            Errno::CANCELED | Errno::NOENT => error!(Busy, "another process has just changed {self}; retry"),
            _ => cause.into(),
        })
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
        step(format_args!("opening {self}"));
        match Image::peek(&self.pool, &self.image_id) {
            Err(cause) if cause.errno == Errno::NOENT && self.is_queued_for_flatten()? => {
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
    pub fn ensure_not_secondary(&self, image: &Image) -> Result<()> {
        ensure!(
            image.mirroring()? != Mirroring::Secondary,
            Precondition,
            "{self} is the secondary copy of a mirrored image; do this on the primary site"
        );
        Ok(())
    }

    /// For deletes. A copy that rbd-mirror keeps up to date follows its primary, so there is
    /// nothing to do here. Any other secondary would never go, and is an error.
    pub fn is_left_to_primary(&self, image: &Image) -> Result<bool> {
        if image.mirroring()? != Mirroring::Secondary {
            return Ok(false);
        }
        if image.mirror_reports()?.local.state != SiteState::Replaying {
            self.ensure_not_secondary(image)?;
        }
        tracing::info!("{self} is a secondary copy, and is left to its primary");
        Ok(true)
    }

    /// For mapping.
    pub fn ensure_usable_here(&self, image: &Image) -> Result<()> {
        ensure!(
            image.mirroring()? != Mirroring::Secondary,
            Precondition,
            "{self} is the secondary copy of a mirrored image; promote it first"
        );
        Ok(())
    }

    /// Why this is not a volume of `class`, if it is not.
    pub fn differs_from(&self, class: &Class) -> Option<String> {
        // Nothing says which class an adopted volume was made with.
        let record = self.record.as_ref().filter(|record| record.handle.is_none())?;
        let is_here = |placement: &&Placement| {
            placement.pool.as_str() == self.pool.name() || record.id.token.matches_pool(placement.pool.as_str())
        };
        let mut here = class.placements.iter().filter(is_here).peekable();
        if record.id.cluster != class.cluster || here.peek().is_none() {
            return Some(format!("it is in pool {} of clusterID \"{}\"", self.pool, record.id.cluster));
        }
        let same = here.any(|placement| class.matches(placement, &record.parameters));
        (!same).then(|| format!("it was made with the parameters {:?}", record.parameters))
    }

    /// The context is for people and their tools. The node can do without it.
    pub fn volume(&self) -> Result<Volume> {
        let record = self.own_record()?;
        let mut context = record.parameters.clone();
        for (key, value) in [
            ("clusterID", record.id.cluster.as_str()),
            ("pool", self.pool.name()),
            ("radosNamespace", self.pool.namespace().as_str()),
            ("imageName", &record.image),
        ] {
            context.extend((!value.is_empty()).then(|| (key.to_owned(), value.to_owned())));
        }
        Ok(Volume {
            id: record.reference(),
            size: self.capacity(),
            context,
            source: record.source.clone(),
            topology: record.topology.clone(),
        })
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "image {}/{}", self.pool, self.name)
    }
}

fn value_of<'a>(header: &'a Header, key: &str) -> &'a [u8] {
    header.metadata.get(key).map_or(&[], Vec::as_slice)
}
