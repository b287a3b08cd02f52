//! Writes the files of a takeover into the working directory, and prints its steps.

use std::fs;

use serde_json::json;

use super::command_flags::Takeover;
use crate::commands::{Objects, plan_takeover};
use crate::error::{Context, Result, ensure};

pub fn run(flags: &Takeover, driver: &str) -> Result<()> {
    let plan = plan_takeover(&Objects::read(&flags.objects)?, driver, &flags.image, &flags.chart)?;
    let files: Vec<_> = plan.files.iter().map(|(name, content)| (*name, format!("{content:#}\n"))).collect();
    for (name, content) in &files {
        let is_free = fs::read(name).map_or(true, |present| present == content.as_bytes());
        ensure!(is_free, Conflict, "{name} exists with other contents; move it away");
    }
    files.iter().try_for_each(|(name, content)| fs::write(name, content).context(format_args!("write {name}")))?;
    let names: Vec<_> = files.iter().map(|(name, _)| *name).collect();
    flags.output.form.print(&json!({"files": names, "steps": plan.steps, "notes": plan.notes}), || {
        let notes = plan.notes.iter().map(|note| format!("\n# Note: {note}"));
        let steps = (1..)
            .zip(&plan.steps)
            .map(|(number, step)| format!("\n\n# {number}. {}\n{}", step.purpose, step.commands.join("\n")));
        format!("# Wrote {}.{}", names.join(", "), notes.chain(steps).collect::<String>())
    })
}
