//! The Controller service.

use std::sync::Arc;

use tonic::Request;

use super::calls::{Calls, Job, Reply};
use super::csi;
use super::csi::controller_server::Controller;
use super::csi::controller_service_capability::{self, Rpc, rpc};
use super::csi::validate_volume_capabilities_response::Confirmed;
use super::request::{self, signed};
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::id::{ClusterId, VolumeId};
use crate::volume::{Capability, Class, Context, CreateRequest, Expectation, Volume, Volumes, parse_handle};

const CAPABILITIES: [rpc::Type; 3] =
    [rpc::Type::CreateDeleteVolume, rpc::Type::ExpandVolume, rpc::Type::SingleNodeMultiWriter];

pub struct Service {
    pub calls: Arc<Calls>,
    pub volumes: Arc<Volumes>,
}

impl Service {
    fn job<T>(
        &self,
        subject: String,
        cluster: Option<&ClusterId>,
        work: impl FnOnce(&Volumes) -> Result<T> + Send + 'static,
    ) -> Job<T> {
        let volumes = self.volumes.clone();
        let lane = format!("controller {}", cluster.map_or("", ClusterId::as_str));
        Job { subject, lane, changes: Some("controller"), work: Box::new(move || work(&volumes)) }
    }
}

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<csi::ControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::ControllerGetCapabilitiesResponse> {
        let wrap = |kind: rpc::Type| csi::ControllerServiceCapability {
            r#type: Some(controller_service_capability::Type::Rpc(Rpc { r#type: kind.into() })),
        };
        let capabilities = CAPABILITIES.map(wrap).into();
        self.calls.answer("ControllerGetCapabilities", csi::ControllerGetCapabilitiesResponse { capabilities })
    }

    async fn create_volume(&self, request: Request<csi::CreateVolumeRequest>) -> Reply<csi::CreateVolumeResponse> {
        let plan = |wire| {
            let request = create_request(wire)?;
            let (name, cluster) = (request.name.clone(), request.class.cluster.clone());
            Ok(self.job(name, Some(&cluster), move |volumes| {
                Ok(csi::CreateVolumeResponse { volume: Some(volumes.create(&request)?.into()) })
            }))
        };
        self.calls.serve("CreateVolume", request, plan).await
    }

    async fn delete_volume(&self, request: Request<csi::DeleteVolumeRequest>) -> Reply<csi::DeleteVolumeResponse> {
        let plan = |wire: csi::DeleteVolumeRequest| {
            let (id, secrets) = (volume_id(&wire.volume_id)?, Secrets::from(wire.secrets));
            let cluster = id.as_ref().map(|id| id.cluster.clone());
            Ok(self.job(wire.volume_id, cluster.as_ref(), move |volumes| {
                match id {
                    Some(id) => volumes.delete(&id, &secrets)?,
                    None => tracing::warn!("this is not a volume ID, so there is nothing to delete"),
                }
                Ok(csi::DeleteVolumeResponse {})
            }))
        };
        self.calls.serve("DeleteVolume", request, plan).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<csi::ControllerExpandVolumeRequest>,
    ) -> Reply<csi::ControllerExpandVolumeResponse> {
        let plan = |wire: csi::ControllerExpandVolumeRequest| {
            let range = request::capacity_range(wire.capacity_range)?;
            ensure!(!range.is_open(), Invalid, "capacity_range is required");
            request::check_optional_capability(wire.volume_capability.as_ref())?;
            let (id, secrets) = (existing_volume_id(&wire.volume_id)?, Secrets::from(wire.secrets));
            Ok(self.job(wire.volume_id, Some(&id.cluster.clone()), move |volumes| {
                let capacity_bytes = signed(volumes.expand(&id, range, &secrets)?);
                // Raw block too: loop devices and read-only mappings do not follow by themselves.
                Ok(csi::ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: true })
            }))
        };
        self.calls.serve("ControllerExpandVolume", request, plan).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<csi::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<csi::ValidateVolumeCapabilitiesResponse> {
        let plan = |wire: csi::ValidateVolumeCapabilitiesRequest| {
            ensure!(!wire.volume_capabilities.is_empty(), Invalid, "volume_capabilities is required");
            wire.volume_capabilities
                .iter()
                .try_for_each(|capability| request::complete_capability(capability).map(drop))?;
            let (id, secrets) = (existing_volume_id(&wire.volume_id)?, Secrets::from(wire.secrets));
            let asked = Confirmed {
                volume_context: wire.volume_context,
                volume_capabilities: wire.volume_capabilities,
                parameters: wire.parameters,
                mutable_parameters: wire.mutable_parameters,
            };
            let job = self.job(wire.volume_id, Some(&id.cluster.clone()), move |volumes| {
                let objection = volumes.validate(&id, expectation(&asked), &secrets)?;
                Ok(csi::ValidateVolumeCapabilitiesResponse {
                    confirmed: objection.is_none().then_some(asked),
                    message: objection.unwrap_or_default(),
                })
            });
            Ok(Job { changes: None, ..job })
        };
        self.calls.serve("ValidateVolumeCapabilities", request, plan).await
    }
}

fn volume_id(text: &str) -> Result<Option<VolumeId>> {
    ensure!(!text.is_empty(), Invalid, "volume_id is required");
    parse_handle(text)
}

fn existing_volume_id(text: &str) -> Result<VolumeId> {
    volume_id(text)?.ok_or_else(|| error!(NotFound, "{text:?} is not a volume ID; it may be cut short or mistyped"))
}

fn create_request(wire: csi::CreateVolumeRequest) -> Result<CreateRequest> {
    ensure!(!wire.name.is_empty(), Invalid, "name is required");
    ensure!(wire.name.len() <= 1024, Invalid, "name must not be longer than 1024 bytes");
    let is_banned = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
    ensure!(!wire.name.contains(is_banned), Invalid, "name must not contain control characters");
    ensure!(!wire.volume_capabilities.is_empty(), Invalid, "volume_capabilities is required");
    ensure!(
        wire.volume_content_source.is_none(),
        Invalid,
        "volume_content_source is not supported; remove the data source"
    );
    ensure!(
        wire.mutable_parameters.is_empty(),
        Invalid,
        "mutable_parameters are not supported; remove the attributes class"
    );
    Ok(CreateRequest {
        range: request::capacity_range(wire.capacity_range)?,
        capabilities: wire.volume_capabilities.iter().map(request::capability).collect::<Result<_>>()?,
        class: Class::parse(&wire.parameters)?,
        name: wire.name,
        secrets: wire.secrets.into(),
    })
}

/// Fails if no volume could be used as asked.
fn expectation(asked: &Confirmed) -> Result<Expectation> {
    let capabilities: Vec<_> = asked.volume_capabilities.iter().map(request::capability).collect::<Result<_>>()?;
    capabilities.iter().try_for_each(Capability::check_supported)?;
    ensure!(asked.mutable_parameters.is_empty(), Invalid, "mutable_parameters are not supported");
    let class = (!asked.parameters.is_empty()).then(|| Class::parse(&asked.parameters)).transpose()?;
    Ok(Expectation { capabilities, context: Context::parse(asked.volume_context.clone())?, class })
}

impl From<Volume> for csi::Volume {
    fn from(volume: Volume) -> Self {
        Self {
            capacity_bytes: signed(volume.size),
            volume_id: volume.id.into(),
            volume_context: volume.context,
            ..Self::default()
        }
    }
}
