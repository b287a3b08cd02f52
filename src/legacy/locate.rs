//! From a handle to the name of its image. "Not there" is said only when every place has answered.

use super::handle::{Handle, TEMP_SUFFIX, Target, Uuid};
use super::journal::{self, Kind};
use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::{ClusterId, Generation, ImageName, PoolNumber, digest};
use crate::progress::step;
use crate::volume::{Backend, Entry, Session, Stored};

pub const UNPROVEN: &str = "nothing proves that it is";

/// A name that is provably the handle's. Its image may be gone, or unfinished.
pub struct Located {
    pub session: Session,
    pub pool: Pool,
    pub name: ImageName,
    pub journal: Option<journal::Entry>,
}

/// It is derived, so that processes that adopt one image agree, and its tombstone can be found.
pub fn generation_of(name: &ImageName) -> Generation {
    Generation(digest(&[name.as_str().as_bytes()]))
}

impl Located {
    pub fn from_journal(session: &Session, entry: journal::Entry) -> Result<Self> {
        Ok(Self { session: session.clone(), pool: entry.pool.clone(), name: entry.image()?, journal: Some(entry) })
    }

    /// The image, or its tombstone.
    pub fn read(&self) -> Result<Option<Stored>> {
        match Entry::read(&self.pool, &self.name)?.into_image() {
            None => Ok(Entry::read(&self.pool, &self.name.tombstone(generation_of(&self.name)))?.into_image()),
            found => Ok(found),
        }
    }

    pub fn temp_name(&self) -> Result<ImageName> {
        ImageName::new(&format!("{}{TEMP_SUFFIX}", self.name))
    }
}

impl Backend {
    /// `named` is the image that the volume's attributes name, if there are any.
    pub(super) fn locate(
        &self,
        handle: &Handle,
        kind: Kind,
        named: Option<&str>,
        secrets: &Secrets,
    ) -> Result<Option<Located>> {
        let (number, uuid) = match &handle.target {
            Target::Journaled(number, uuid) => (*number, uuid),
            Target::InTree(..) if kind == Kind::Snapshot => return Ok(None),
            Target::InTree(pool, name) => {
                let session = self.connect(&self.config.static_cluster(&handle.cluster)?, secrets)?;
                let Some(pool) = session.pool(pool)? else { return Ok(None) };
                ensure!(
                    !pool.has_format_1_image(name)?,
                    Precondition,
                    "image {pool}/{name} has the old format 1; convert it with `rbd migration`"
                );
                return Ok(Some(Located { session, pool, name: name.clone(), journal: None }));
            }
        };
        let look = |cluster: &ClusterId, number: PoolNumber| {
            let session = self.connect(cluster, secrets)?;
            let Some(pool) = session.pool_numbered(number)? else { return Ok(None) };
            if let Some(entry) = journal::Entry::read(&pool, kind, uuid)? {
                return Located::from_journal(&session, entry).map(Some);
            }
            let name = name_without_journal(&pool, handle, (kind, uuid), named)?;
            Ok(name.map(|name| Located { session, pool, name, journal: None }))
        };

        let mut outcome = look(&handle.cluster, number);
        if kind == Kind::Volume && !matches!(outcome, Ok(Some(_))) {
            for (cluster, number) in self.config.mapped_pools(&handle.cluster, number)? {
                match look(&cluster, number) {
                    Ok(Some(found)) => return Ok(Some(found)),
                    other => outcome = outcome.and(other),
                }
            }
        }
        outcome
    }
}

/// Mirroring carries an image to another site, but not the journal.
fn name_without_journal(
    pool: &Pool,
    handle: &Handle,
    (kind, uuid): (Kind, &Uuid),
    named: Option<&str>,
) -> Result<Option<ImageName>> {
    let default = kind.default_name(uuid)?;
    if pool.image_id(&default)?.is_some() {
        return Ok(Some(default));
    }
    if journal::Entry::read(pool, kind.other(), uuid)?.is_some() {
        return Ok(None);
    }
    step(format_args!("listing the images of pool {pool}"));
    let (of_other_kind, mut unproven) = (kind.other().default_name(uuid)?, None);
    for image in pool.images() {
        let (listed, id) = image?;
        let original = listed.original();
        let name = original.as_str().strip_suffix(TEMP_SUFFIX).unwrap_or(original.as_str());
        if !name.ends_with(uuid.as_str()) || name == of_other_kind.as_str() {
            continue;
        }
        let adopted_as = Stored::read(pool, &listed, id)?.and_then(|stored| stored.record?.handle);
        let is_adopted = kind == Kind::Volume && adopted_as.is_some_and(|other| other.is_for_same_image(handle));
        if name == default.as_str() || Some(name) == named || is_adopted {
            return ImageName::new(name).map(Some);
        }
        unproven = unproven.or((name == listed.as_str()).then_some(listed));
    }
    // It may as well be somebody's copy of the volume.
    if let Some(name) = unproven {
        bail!(
            Precondition,
            "ceph-csi's journal lacks {handle}, so {UNPROVEN} image {pool}/{name}; \
             if it is, stage the volume once, and otherwise rename that image"
        );
    }
    Ok(None)
}
