//! Compares one driver with few volumes and with many volumes. Each size has its own pool and process, so that their
//! runs can alternate.

use crate::contender::{Contender, Features};
use crate::figures::Figure;
use crate::session::{Plan, Session};
use crate::timing::Timing;
use crate::{Result, node_works, works};

fn contender_name(volumes: usize) -> String {
    format!("{volumes} volumes")
}

pub fn run(session: &Session<'_>) -> Result<Vec<Figure>> {
    let flags = session.flags;
    let (Some(node), [small, large]) = (flags.endpoint.first(), &flags.scale_endpoint[..]) else {
        return Err("scale needs an --endpoint, and --scale-endpoint twice".into());
    };
    let fill = |endpoint, volumes| -> Result<Contender> {
        eprintln!("Creating {volumes} volumes");
        let contender =
            Contender { name: contender_name(volumes), ..session.driver(endpoint, &node.name, Features::Layering)? };
        works::new_volumes(&*contender.provisioner, volumes).map_err(|error| format!("scale: {error}"))?;
        Ok(contender)
    };
    let [few, many] = flags.sizes();
    let both = [&fill(small, few)?, &fill(large, many)?];

    // Listing comes last, because the memory that it leaves resident would count towards the peaks of the other
    // benchmarks.
    let mut figures = session.take_turns("scale-create", &both, Plan::Rounds(40, 5), works::create)?;
    figures.extend(session.take_turns("scale-delete", &both, Plan::Rounds(12, 3), works::delete)?);
    figures.extend(session.take_turns_in_guest("scale-stage", &both, Plan::Rounds(4, 2), node_works::stage)?);
    figures.extend(session.take_turns("scale-list", &both, Plan::Once(3, 1), |meter, contender, calls| {
        let (provisioner, images) = (&*contender.provisioner, contender.pool.images()?.len());
        let list = |(): &()| ensure_all_listed(provisioner.list()?, images);
        meter.measure(contender.process, || Timing::of(&vec![(); calls], 1, list))
    })?);
    Ok(figures)
}

fn ensure_all_listed(listed: usize, images: usize) -> Result<()> {
    if listed == images { Ok(()) } else { Err(format!("it lists {listed} of {images} images").into()) }
}
