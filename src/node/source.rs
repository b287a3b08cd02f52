//! The image that a stage request means, and who else is using it.

use std::time::Duration;

use super::site::Handle;
use crate::ceph::{ClientId, Image};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::id::ImageName;
use crate::legacy::{self, VolumeRef};
use crate::progress::{poll, step};
use crate::volume::{Backend, Context, NodeOptions, Session, Stored, User};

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
        let (session, stored) = match (VolumeRef::parse(handle.as_str()), context.static_location()?) {
            (Ok(Some(volume @ VolumeRef::Own(_))), _) | (Ok(Some(volume)), None) => {
                backend.live_volume(&volume, context.image_name(), secrets)?
            }
            (parsed, Some((cluster, pool))) => {
                let is_in_tree =
                    matches!(parsed, Ok(Some(VolumeRef::Legacy(legacy))) if legacy.in_tree_image().is_some());
                let name = context.image_name().filter(|_| is_in_tree).unwrap_or(handle.as_str());
                let name = ImageName::new(name).map_err(|fault| fault.about("the handle of a static volume"))?;
                let session = backend.connect(&backend.config.static_cluster(&cluster)?, secrets)?;
                context.check_namespace(&session.access.cluster.namespace)?;
                session.image(&pool, &name).map(|stored| (session, stored))?
            }
            (Err(fault), None) => return Err(fault),
            (Ok(None), None) => bail!(
                NotFound,
                "{:?} is not a volume ID; for an image name, set the attribute staticVolume to true",
                handle.as_str()
            ),
        };
        if stored.record.as_ref().is_none_or(|record| record.handle.is_some()) {
            legacy::ensure_unrestricted(&stored)?;
        }
        stored.ensure_not_deleted()?;
        let options = context.node_options(stored.record.as_ref().map(|record| &record.parameters))?;

        let image = stored.peek()?;
        let mirror_daemons = session.mirror_daemons(&stored, &image)?;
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
