//! ControllerPublishVolume and ControllerUnpublishVolume, which do something only with fencing.

use super::attendance::{Fencing, Tenure, is_among};
use super::{AccessMode, Context, Stored, Strings, Volumes};
use crate::config::Secrets;
use crate::error::{Result, bail};
use crate::legacy::VolumeRef;

const CONTEXT_KEY: &str = "fencing";

impl Fencing {
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Off => None,
            Self::Possible => Some("possible"),
            Self::Tracked => Some("tracked"),
        }
    }

    pub fn named(name: Option<&String>) -> Self {
        [Self::Possible, Self::Tracked]
            .into_iter()
            .find(|fencing| fencing.name() == name.map(String::as_str))
            .unwrap_or_default()
    }

    pub fn as_publish_context(self) -> Strings {
        self.name().map(|name| (CONTEXT_KEY.to_owned(), name.to_owned())).into_iter().collect()
    }

    pub fn from_publish_context(context: &Strings) -> Self {
        Self::named(context.get(CONTEXT_KEY))
    }
}

impl Volumes {
    /// `None` is a static volume, which an unpublish could not find again.
    pub fn publish(
        &self,
        volume: Option<&VolumeRef>,
        node: &str,
        mode: AccessMode,
        context: &Context,
        secrets: &Secrets,
    ) -> Result<Fencing> {
        let volume = match volume {
            _ if !self.settings.fencing => return Ok(Fencing::Off),
            Some(volume) => volume,
            None => return Ok(Fencing::Possible),
        };
        let (_, stored) = self.backend.live_volume(volume, context.image_name(), secrets)?;
        let tenure =
            if matches!(mode, AccessMode::Readers | AccessMode::Shared) { Tenure::Shared } else { Tenure::Alone };
        stored.change_attendance(|attendance| {
            let mut others = attendance.published.iter().filter(|(other, _)| *other != node);
            if let Some((other, _)) = others.find(|(_, theirs)| [tenure, **theirs].contains(&Tenure::Alone)) {
                bail!(
                    Precondition,
                    "{stored} is published to node {other}; unpublish it there first, \
                     or use `rbd-csi release` if the orchestrator has forgotten that"
                );
            }
            attendance.published.insert(node.to_owned(), tenure);
            Ok(())
        })?;
        Ok(Fencing::Tracked)
    }

    /// `None` stands for all nodes.
    pub fn unpublish(&self, volume: &VolumeRef, node: Option<&str>, secrets: &Secrets) -> Result<()> {
        if !self.settings.fencing {
            return Ok(());
        }
        self.backend.volume_as_it_is(volume, secrets)?.map_or(Ok(()), |stored| stored.release(node))
    }
}

impl Stored {
    /// Takes the volume from a node, with no help from that node.
    pub fn release(&self, node: Option<&str>) -> Result<()> {
        let is_meant = |other: &str| node.is_none_or(|node| node == other);
        let attendance = self.change_attendance(|attendance| {
            attendance.published.retain(|other, _| !is_meant(other));
            Ok(())
        })?;
        self.fence(&attendance, |_, client| is_meant(&client.node))?;

        if attendance.clients.values().any(|client| !client.fenceable && is_meant(&client.node)) {
            let watchers = self.peek()?.watchers()?;
            if attendance
                .clients
                .iter()
                .any(|(id, client)| !client.fenceable && is_meant(&client.node) && is_among(*id, &watchers))
            {
                tracing::warn!(
                    "{self} was staged without fencing and stays in use; its client may serve other volumes"
                );
            }
            self.forget_clients(|id, client| !client.fenceable && is_meant(&client.node) && !is_among(id, &watchers))?;
        }
        Ok(())
    }
}
