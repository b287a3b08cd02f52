//! The operator's commands.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::flags::Flags;
use super::output::Output;
use crate::error::Result;
use crate::id::{ClusterId, PoolName};
use crate::operator::{self, PersistentVolumes, Scope};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Report what of a ceph-csi installation this driver cannot serve
    TakeoverCheck(Check),
}

#[derive(Args, Debug)]
pub struct Check {
    #[command(flatten)]
    scope: ScopeFlags,
    /// Also check these: the output of `kubectl get pv -o json`, or - for standard input
    #[arg(long, value_name = "FILE")]
    pvs: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlag,
}

#[derive(Args, Debug)]
struct ScopeFlags {
    /// Look only at this clusterID; can be repeated
    #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
    cluster: Vec<ClusterId>,
    /// Look only at this pool; can be repeated
    #[arg(long, value_name = "NAME", value_parser = PoolName::new)]
    pool: Vec<PoolName>,
}

#[derive(Args, Debug)]
struct OutputFlag {
    /// The form of the result
    #[arg(long = "output", short = 'o', value_name = "FORM", default_value = "table")]
    form: Output,
}

impl ScopeFlags {
    fn scope(&self) -> Scope {
        Scope { clusters: self.cluster.clone(), pools: self.pool.clone() }
    }
}

/// Returns the exit code.
pub fn run(command: &Command, flags: &Flags) -> Result<u8> {
    let backend = flags.backend();
    match command {
        Command::TakeoverCheck(Check { scope, pvs, output }) => {
            let list = pvs.as_deref().map(PersistentVolumes::read).transpose()?;
            let volumes = list.as_ref().map(|list| (list, flags.drivername.as_str()));
            let survey = operator::takeover_check(&backend, &scope.scope(), volumes)?;
            let checked = format!("{} images of ceph-csi's and {} PVs", survey.images, survey.persistent_volumes);
            output.form.print_findings(&survey, &checked, &survey.findings)
        }
    }
}
