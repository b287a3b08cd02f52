//! csi-addons' Identity service.

use std::sync::Arc;

use tonic::Request;

use super::wire::identity::capability::{self as kinds, Type};
use super::wire::identity::identity_server::Identity;
use super::wire::identity::{self as wire, Capability};
use crate::grpc::calls::{Calls, Reply};

pub struct IdentityService {
    pub calls: Arc<Calls>,
    pub name: String,
    pub has_controller: bool,
    pub has_node: bool,
}

/// Builds an array of capabilities. Each line names a generated message, the module of its `Type` enum, and the
/// variants.
macro_rules! capabilities {
    ($($message:ident $module:ident: $($kind:ident),+;)*) => {
        [$($(Capability { r#type: Some(Type::$message(kinds::$message { r#type: kinds::$module::Type::$kind.into() })) },)+)*]
    };
}

#[tonic::async_trait]
impl Identity for IdentityService {
    async fn get_identity(&self, _: Request<wire::GetIdentityRequest>) -> Reply<wire::GetIdentityResponse> {
        let name = self.name.clone();
        let vendor_version = env!("CARGO_PKG_VERSION").to_owned();
        self.calls.answer("AddonsGetIdentity", wire::GetIdentityResponse { name, vendor_version, ..Default::default() })
    }

    async fn get_capabilities(&self, _: Request<wire::GetCapabilitiesRequest>) -> Reply<wire::GetCapabilitiesResponse> {
        let of_controller = capabilities! {
            Service service: ControllerService;
            ReclaimSpace reclaim_space: Offline;
            NetworkFence network_fence: NetworkFence;
            VolumeReplication volume_replication: VolumeReplication, GetReplicationDestinationInfo;
            VolumeGroup volume_group: VolumeGroup, LimitVolumeToOneVolumeGroup, DoNotAllowVgToDeleteVolumes;
            VolumeGroup volume_group: ModifyVolumeGroup, GetVolumeGroup, ListVolumeGroups;
        };
        let of_node = capabilities! {
            Service service: NodeService;
            ReclaimSpace reclaim_space: Online;
            NetworkFence network_fence: GetClientsToFence;
            EncryptionKeyRotation encryption_key_rotation: Encryptionkeyrotation;
        };

        let mut capabilities = Vec::new();
        if self.has_controller {
            capabilities.extend(of_controller);
        }
        if self.has_node {
            capabilities.extend(of_node);
        }
        self.calls.answer("AddonsGetCapabilities", wire::GetCapabilitiesResponse { capabilities })
    }

    async fn probe(&self, _: Request<wire::ProbeRequest>) -> Reply<wire::ProbeResponse> {
        self.calls.answer("AddonsProbe", wire::ProbeResponse { ready: Some(true) })
    }
}
