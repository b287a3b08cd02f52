//! The image that a stage request means, and who else is using it.

use std::time::Duration;

use super::site::Handle;
use crate::ceph::{Image, Mirroring};
use crate::config::Secrets;
use crate::error::{Result, bail, ensure, error};
use crate::id::{ImageName, VolumeId};
use crate::progress::{poll, step};
use crate::volume::{Backend, Context, Entry, NodeOptions, Session, Stored, parse_handle};

/// Long enough for a resize or a snapshot to close the image again.
const PASSING_USER: Duration = Duration::from_secs(2);

pub struct Source {
    pub session: Session,
    pub stored: Stored,
    pub options: NodeOptions,
    image: Image,
    mirror_daemons: usize,
}

impl Source {
    pub fn find(backend: &Backend, handle: &Handle, context: &Context, secrets: &Secrets) -> Result<Self> {
        let (session, stored) = match (VolumeId::parse(handle.as_str()), context.static_location()?) {
            (Ok(None) | Err(_), Some((cluster, pool))) => {
                let name =
                    ImageName::new(handle.as_str()).map_err(|fault| fault.about("the handle of a static volume"))?;
                let session = backend.connect(&cluster, secrets)?;
                context.check_namespace(&session.access.cluster.namespace)?;
                let entry = session.pool(&pool)?.map(|pool| Entry::read(&pool, &name)).transpose()?;
                let stored = entry.and_then(Entry::into_image);
                (
                    session,
                    stored.ok_or_else(|| {
                        error!(NotFound, "image {pool}/{name} does not exist in cluster \"{cluster}\"")
                    })?,
                )
            }
            _ => {
                let Some(id) = parse_handle(handle.as_str())? else {
                    bail!(
                        NotFound,
                        "{:?} is not a volume ID; for an image name, set the attribute staticVolume to true",
                        handle.as_str()
                    );
                };
                let session = backend.connect(&id.cluster, secrets)?;
                let stored = session.live_volume(&id)?;
                (session, stored)
            }
        };
        stored.ensure_not_deleted()?;
        let options = context.node_options(stored.record.as_ref().map(|record| &record.parameters))?;

        step(format_args!("opening {stored}"));
        let image = Image::peek(&stored.pool, &stored.image_id)?;
        let mirror_daemons = match image.mirroring()? {
            Mirroring::Off => 0,
            Mirroring::Primary => session.access.cluster.mirror_daemons,
            Mirroring::Secondary => {
                bail!(Precondition, "{stored} is the secondary copy of a mirrored image; promote it first")
            }
        };
        Ok(Self { session, stored, options, image, mirror_daemons })
    }

    /// Fails if the image has more users than the `own` mappings of this staging.
    pub fn ensure_no_other_user(&self, own: usize) -> Result<()> {
        step(format_args!("checking who uses {}", self.stored));
        let mut users = Vec::new();
        let alone = poll(PASSING_USER, || {
            users = self.image.watchers()?;
            Result::<_>::Ok((users.len() <= own + self.mirror_daemons).then_some(()))
        })?;
        let users: Vec<String> = users.iter().map(ToString::to_string).collect();
        ensure!(
            alone.is_some(),
            Precondition,
            "{} is in use by {}; unstage it there first. A client that has died stops counting after 30 s",
            self.stored,
            users.join(", ")
        );
        Ok(())
    }

    /// After mapping, which goes by name: the name was the same image's throughout, and a delete
    /// that has not seen the mapping has not begun.
    pub fn confirm(&mut self) -> Result<()> {
        self.stored = self
            .stored
            .reread()?
            .ok_or_else(|| error!(Busy, "{} was removed while it was being mapped", self.stored))?;
        self.stored.ensure_not_deleted()
    }

    /// Whether the image or an ancestor has any data, as of now.
    pub fn has_data(&self) -> Result<bool> {
        step(format_args!("looking for data in {}", self.stored));
        Ok(Image::peek(&self.stored.pool, &self.stored.image_id)?.has_data(true)?)
    }
}
