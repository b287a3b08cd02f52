//! Runs the operator's commands, and shows their results.

use std::fs::{self, File};
use std::io::Write;

use clap::CommandFactory;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use super::command_flags::{Check, Command, Import, Listing, Recovery, ScopeFlags, Subject};
use super::flags::Flags;
use super::output::{Output, fields, table};
use crate::config::Secrets;
use crate::error::{Context, Result, bail, ensure};
use crate::id::{digest, hex};
use crate::operator::{self, KubernetesOptions, PersistentVolumes, Recovered, Scope, Summary};
use crate::volume::Backend;

struct Run<'a> {
    flags: &'a Flags,
    backend: Backend,
    /// Drawn only on a terminal.
    progress: ProgressBar,
}

/// Returns the exit code.
pub fn run(command: &Command, flags: &Flags) -> Result<u8> {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").unwrap_or_else(|_| ProgressStyle::default_bar());
    let progress = ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    let run = Run { flags, backend: flags.backend(), progress };
    let done = match command {
        Command::Doctor(check) => return run.doctor(check),
        Command::TakeoverCheck(check) => return run.takeover_check(check),
        Command::Inspect { id, output } => run.inspect(id.trim(), output.form),
        Command::Volumes(listing) => run.volumes(listing),
        Command::Recover(recovery) => run.recover(recovery),
        Command::Import(import) => run.import(import),
        Command::Undelete(subject) => run.undelete(subject),
        Command::Release { subject, node } => run.release(subject, node),
        Command::Repair { subject, cancel } => run.repair(subject, *cancel),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Flags::command(), env!("CARGO_PKG_NAME"), &mut script);
            Output::Table.print(&(), || String::from_utf8_lossy(&script).into_owned())
        }
    };
    done.map(|()| 0)
}

impl Run<'_> {
    fn scope(&self, flags: &ScopeFlags) -> Scope {
        Scope { clusters: flags.cluster.clone(), pools: flags.pool.clone(), progress: self.progress.clone() }
    }

    fn print(&self, form: Output, value: &impl serde::Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        self.progress.finish_and_clear();
        form.print(value, for_people)
    }

    fn doctor(&self, Check { scope, pvs, output }: &Check) -> Result<u8> {
        let list = pvs.as_deref().map(PersistentVolumes::read).transpose()?;
        let pvs = list.as_ref().map(|list| list.of_driver(&self.flags.drivername)).transpose()?;
        let found = operator::doctor(
            &self.backend,
            &self.scope(scope),
            (self.flags.chain_limits(), self.flags.default_mounter),
            pvs,
        );
        self.progress.finish_and_clear();
        output.form.print_findings(
            &found,
            &format!("{} clusters and {} images", found.clusters, found.images),
            &found.findings,
        )
    }

    fn takeover_check(&self, Check { scope, pvs, output }: &Check) -> Result<u8> {
        let list = pvs.as_deref().map(PersistentVolumes::read).transpose()?;
        let pvs = list.as_ref().map(|list| list.of_driver(&self.flags.drivername)).transpose()?;
        let survey = operator::takeover_check(&self.backend, &self.scope(scope), pvs)?;
        let checked = format!("{} images of ceph-csi's and {} PVs", survey.images, survey.persistent_volumes);
        self.progress.finish_and_clear();
        output.form.print_findings(&survey, &checked, &survey.findings)
    }

    fn inspect(&self, id: &str, form: Output) -> Result<()> {
        let inspection = operator::inspect(&self.backend, id, &self.progress)?;
        self.print(form, &inspection, || fields(&json!(inspection)))?;
        inspection.failure.map_or(Ok(()), Err)
    }

    fn volumes(&self, Listing { scope, claim, namespace, image, deleted, output }: &Listing) -> Result<()> {
        let is_named = |wanted: &Option<String>, within: Option<&String>, name: Option<&String>| {
            wanted.as_ref().is_none_or(|wanted| match wanted.split_once('/') {
                Some((first, second)) => {
                    (within.map(String::as_str), name.map(String::as_str)) == (Some(first), Some(second))
                }
                None => name == Some(wanted),
            })
        };
        let mut all: Vec<Summary> =
            operator::volumes(&self.backend, &self.scope(scope))?.into_iter().map(|(summary, _)| summary).collect();
        all.retain(|volume| {
            volume.deleted == *deleted
                && is_named(claim, volume.namespace.as_ref(), volume.claim.as_ref())
                && is_named(namespace, None, volume.namespace.as_ref())
                && is_named(image, Some(&volume.pool), Some(&volume.image))
        });
        all.sort_by_cached_key(|volume| (volume.namespace.clone(), volume.claim.clone(), volume.request_name.clone()));
        let row = |volume: &Summary| {
            let name = volume
                .namespace
                .as_ref()
                .zip(volume.claim.as_ref())
                .map(|(namespace, claim)| format!("{namespace}/{claim}"));
            let place = volume.retained_until.clone().unwrap_or_else(|| format!("{}/{}", volume.pool, volume.image));
            [
                name.unwrap_or_else(|| volume.request_name.clone()),
                HumanBytes(volume.size_bytes).to_string(),
                place,
                volume.id.to_string(),
            ]
        };
        let header = ["CLAIM OR NAME", "SIZE", if *deleted { "RETAINED UNTIL" } else { "IMAGE" }, "ID"];
        self.print(output.form, &json!({"volumes": all}), || table(header, all.iter().map(row)))?;
        ensure!(!all.is_empty() || (claim.is_none() && image.is_none()), NotFound, "no volume has that claim or image");
        Ok(())
    }

    fn recover(&self, recovery: &Recovery) -> Result<()> {
        let (mut found, ids) = (operator::recover(&self.backend, &self.scope(&recovery.scope))?, &recovery.id);
        let all: Vec<_> = found
            .volumes
            .iter()
            .map(|volume| volume.summary.id.to_string())
            .chain(found.snapshots.iter().map(|snapshot| snapshot.id.clone()))
            .collect();
        if let Some(missing) = ids.iter().find(|id| !all.contains(id)) {
            bail!(NotFound, "instance \"{}\" has no volume or snapshot {missing}", self.backend.instance);
        }
        ensure!(
            !all.is_empty() || found.unreadable > 0,
            NotFound,
            "instance \"{}\" has no volumes there; check --instanceid",
            self.backend.instance
        );
        found.volumes.retain(|volume| ids.is_empty() || ids.contains(&volume.summary.id.to_string()));
        found.snapshots.retain(|snapshot| ids.is_empty() || ids.contains(&snapshot.id));

        self.write_objects(&found, recovery)?;
        ensure!(
            found.unreadable == 0 || !ids.is_empty(),
            Precondition,
            "{} images could not be read, and are left out",
            found.unreadable
        );
        Ok(())
    }

    fn write_objects(&self, found: &Recovered, recovery: &Recovery) -> Result<()> {
        let Some(directory) = &recovery.nomad else {
            let options = KubernetesOptions {
                driver: &self.flags.drivername,
                storage_class: &recovery.storage_class,
                secret: recovery.secret.as_ref(),
            };
            return self.print(Output::Json, &operator::kubernetes_list(found, &options), String::new);
        };
        fs::create_dir_all(directory).context(format_args!("create {}", directory.display()))?;
        let mut files = Vec::new();
        for volume in &found.volumes {
            let name: String = volume
                .summary
                .request_name
                .replace(|c: char| !c.is_ascii_alphanumeric(), "-")
                .chars()
                .take(100)
                .collect();
            let path = directory
                .join(format!("{name}.{}.hcl", hex(&digest::<4>(&[volume.summary.id.to_string().as_bytes()]))));
            let written = File::create_new(&path)
                .and_then(|mut file| file.write_all(operator::nomad_spec(volume, &recovery.plugin_id).as_bytes()));
            written.context(format_args!("write {}", path.display()))?;
            files.push(path.display().to_string());
        }
        self.print(recovery.output.form, &json!({"files": files}), || files.join("\n"))
    }

    fn import(&self, Import { image: (pool, image), cluster, id, claim, block, output }: &Import) -> Result<()> {
        let all = Scope { clusters: Vec::new(), pools: Vec::new(), progress: self.progress.clone() }
            .clusters(&self.backend)?;
        let cluster = match (cluster.as_ref().or(id.as_ref().map(|id| &id.cluster)), &all[..]) {
            (Some(cluster), _) | (None, [cluster]) => cluster.clone(),
            _ => bail!(Invalid, "the config has several clusters; choose one with --cluster"),
        };
        let request = operator::Import {
            cluster,
            pool: pool.clone(),
            image: image.clone(),
            id: id.clone(),
            claim: claim.clone(),
            block: *block,
        };
        let volume = operator::import(&self.backend, &request)?;
        self.print(output.form, &volume, || volume.id.to_string())
    }

    fn undelete(&self, Subject { id, output }: &Subject) -> Result<()> {
        operator::find_volume(&self.backend, id, &self.progress)?.1.undelete()?;
        let (volume, _) = operator::find_volume(&self.backend, id, &self.progress)?;
        ensure!(!volume.deleted, Busy, "the volume was being deleted meanwhile; try again");
        self.print(output.form, &volume, || {
            format!("The volume is live. `rbd-csi recover --id {id}` prints its PV and claim.")
        })
    }

    fn release(&self, Subject { id, output }: &Subject, node: &str) -> Result<()> {
        let (volume, stored) = operator::find_volume(&self.backend, id, &self.progress)?;
        let attendance = stored.attendance()?;
        let is_known =
            attendance.published.contains_key(node) || attendance.clients.values().any(|client| client.node == node);
        ensure!(is_known, NotFound, "node {node} does not have the volume; `rbd-csi inspect` shows which does");
        stored.release(Some(node))?;
        self.print(output.form, &volume, || format!("The volume is no longer published to node {node}."))
    }

    fn repair(&self, Subject { id, output }: &Subject, cancel: bool) -> Result<()> {
        let (_, stored) = self.backend.live_volume(id, None, &Secrets::default())?;
        if cancel {
            stored.end_repair()?;
            return self.print(output.form, &json!({"snapshot": null}), || "No repair is due.".to_owned());
        }
        let snapshot = stored.request_repair()?;
        let advice =
            format!("The next staging for writing takes the RBD snapshot {snapshot}, and then repairs the filesystem.");
        self.print(output.form, &json!({"snapshot": snapshot}), || advice)
    }
}
