//! The command line, and the wiring of the services.

mod flags;
mod go_syntax;
mod logging;

use std::sync::Arc;

use clap::{CommandFactory, Parser};
use tracing::warn;

use self::flags::Flags;
use crate::config::Config;
use crate::error::{Context, Result};
use crate::node::{Location, Node};
use crate::volume::{Backend, Settings, Volumes};
use crate::{grpc, host};

/// Returns the exit code: 0 after a clean shutdown, 1 for a failure, 2 for a wrong flag.
pub fn run() -> u8 {
    let flags = Flags::parse_from(go_syntax::normalise(std::env::args_os(), &Flags::command()));
    if let Err(error) = flags.check().and_then(|()| logging::start(&flags.log)) {
        eprintln!("error: {error}");
        return 2;
    }
    match serve(flags) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("{error}");
            1
        }
    }
}

fn serve(flags: Flags) -> Result<()> {
    if flags.csi_addons_endpoint.is_some() {
        warn!("--csi-addons-endpoint is not served: this driver has no csi-addons services");
    }
    let both = !flags.controllerserver && !flags.nodeserver;
    let (is_controller, is_node) = (flags.controllerserver || both, flags.nodeserver || both);
    if is_node
        && flags.pidlimit != 0
        && let Err(error) = host::pid_limit::set(u64::try_from(flags.pidlimit).ok())
    {
        warn!("--pidlimit has no effect: {error}");
    }

    let chain = flags.chain_limits();
    let backend = Arc::new(Backend::new(Config::new(flags.config, flags.credentials)));
    let settings = Settings {
        instance: flags.instanceid,
        set_metadata: flags.setmetadata,
        cluster_name: flags.clustername,
        default_mounter: flags.default_mounter,
        chain,
    };
    let node_id = flags.nodeid.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
    let start_node = || {
        let location = Location::new(
            node_id,
            flags.node_labels.into_iter().collect(),
            flags.enable_read_affinity,
            flags.crush_location_labels,
        );
        let topology = location.topology(&flags.drivername, &flags.domainlabels)?;
        Result::<_>::Ok((
            Node::start(backend.clone(), flags.default_mounter, location, flags.limit_interval)?,
            topology,
        ))
    };
    let node = is_node.then(start_node).transpose()?;
    let services = grpc::Services {
        driver_name: flags.drivername,
        controller: is_controller.then(|| Volumes::start(backend.clone(), settings)).transpose()?,
        node,
        slow_call_interval: Some(flags.logslowopinterval).filter(|interval| !interval.is_zero()),
    };

    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().context("start tokio")?;
    let outcome = runtime.block_on(grpc::serve(&flags.endpoint, services));
    runtime.shutdown_background();
    outcome
}
