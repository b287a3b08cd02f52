//! The image that a stage request means, and who else is using it.

use std::time::Duration;

use super::site::Handle;
use crate::ceph::{ClientId, Image, Mirroring};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::id::{ImageName, VolumeId};
use crate::progress::{poll, step};
use crate::volume::{Backend, Context, Entry, NodeOptions, Session, Stored, User, parse_handle};

/// Long enough for a resize or a snapshot to close the image again.
const PASSING_USER: Duration = Duration::from_secs(4);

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

        let image = stored.peek()?;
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
            users = self.users()?;
            Result::<_>::Ok((users.len() <= own + self.mirror_daemons).then_some(()))
        })?;
        ensure!(
            alone.is_some(),
            Precondition,
            "{} is in use by {}; unstage it there first. A client that has died stops counting after 30 s",
            self.stored,
            User::list(&users)
        );
        Ok(())
    }

    pub fn users(&self) -> Result<Vec<User>> {
        self.stored.users(&self.image)
    }

    /// So that the controller can say which nodes use the volume. Nothing else depends on it.
    pub fn note_node(&self, clients: &[ClientId], node: &str) {
        let noted = poll(PASSING_USER, || match self.stored.note_node(&self.image, clients, node) {
            Err(error) if error.kind == Kind::Busy => Ok(None),
            other => other.map(Some),
        });
        if let Err(error) = noted {
            tracing::warn!("cannot note this node on {}: {error}", self.stored);
        }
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
        Ok(self.stored.peek()?.has_data(true)?)
    }
}
