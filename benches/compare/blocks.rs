//! Measures how long the drivers and `rbd diff` take to find the few changed blocks of a huge volume.

use crate::Result;
use crate::contender::{Contender, Source, TIB};
use crate::figures::Figure;
use crate::session::{Plan, Session};
use crate::timing::Timing;

const SIZE: u64 = 10 * TIB;
const OBJECT_BYTES: u64 = 4 << 20;
const CHANGED_OBJECTS: u64 = 256;

pub fn run(session: &Session<'_>, drivers: &[&Contender]) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (place, driver) in drivers.iter().enumerate() {
        let (provisioner, pool) = (&*driver.provisioner, &driver.pool);
        let volume = provisioner.create(Source::Shaped(SIZE, &[]))?;
        let base = provisioner.snapshot(&volume)?;
        // The call is tried before any data is written, so that a driver that cannot track changes on this Ceph uses no
        // space.
        if let Err(error) = provisioner.changed_bytes(&base, &provisioner.snapshot(&volume)?) {
            eprintln!("blocks is SKIPPED for {}: {error}", driver.name);
            continue;
        }
        let (image, data) = (pool.open(volume.image_name()?)?, vec![0xa5; OBJECT_BYTES.try_into()?]);
        image.create_snapshot("before")?;
        (0..CHANGED_OBJECTS).try_for_each(|index| image.write(index * (SIZE / CHANGED_OBJECTS), &data))?;
        image.create_snapshot("after")?;
        drop(image);
        let target = provisioner.snapshot(&volume)?;
        figures.extend(session.take_turns("blocks", &[driver], Plan::Rounds(1, 1), |meter, driver, _| {
            meter.measure(driver.process, || {
                Timing::of(&[()], 1, |()| check(provisioner.changed_bytes(&base, &target)?))
            })
        })?);
        if place == 0 {
            figures.extend(with_rbd(session, driver, &format!("{}/{}@after", pool.name, volume.image_name()?))?);
        }
    }
    Ok(figures)
}

/// Measures `rbd diff`. Without `--whole-object`, that command would ask the OSD about each of 2.6 million objects.
fn with_rbd(session: &Session<'_>, owner: &Contender, spec: &str) -> Result<Vec<Figure>> {
    let figures = session.take_turns("blocks", &[owner], Plan::Rounds(1, 1), |meter, _, _| {
        let mut timing = Timing::default();
        let arguments = ["diff", "--whole-object", "--format=json", "--from-snap=before", spec];
        meter.measure(None, || {
            let text = timing.add(crate::timing::timed(|| session.admin_command("rbd", &arguments)))?;
            let extents: Vec<serde_json::Value> = serde_json::from_str(&text)?;
            check(extents.iter().filter_map(|extent| extent["length"].as_u64()).sum()).map(|()| timing)
        })
    })?;
    Ok(figures.into_iter().map(|figure| Figure { contender: "rbd diff".to_owned(), ..figure }).collect())
}

fn check(bytes: u64) -> Result<()> {
    if bytes == CHANGED_OBJECTS * OBJECT_BYTES {
        Ok(())
    } else {
        Err(format!("it reports {bytes} changed bytes").into())
    }
}
