//! `poolhub install` and `uninstall`. Every component is checked before anything changes, and a
//! failure or an interrupt undoes whatever has been done.

mod action;
mod config_file;
mod coordinator;
mod credentials;
mod error;
mod files;
mod kubelet;
mod running_pods;
mod survey;
mod unit;
mod waiting;
mod yurthub;

use std::{fs::File, net::SocketAddr};

use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    commands::{Outcome, text::say},
    config::Setup,
    listener,
    sys::problems::Problems,
};
use action::{Action, Journal};
use error::InstallError;
use running_pods::RunningPods;
use survey::Survey;

const LOCK: &str = "/run/poolhub-install.lock";

/// Which of the two commands runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Install,
    Uninstall,
}

/// One part of an installation. None of its steps changes the node: the last two say what would.
trait Component {
    fn name(&self) -> &'static str;

    /// Notes what stands in the way, and reserves what it will need.
    fn check(&self, node: &Survey, checks: &mut Checks);

    /// Nothing, if the node is as it should be. `earlier` are the actions of the components before it.
    fn reconcile(&self, node: &Survey, earlier: &[&Action]) -> Vec<Action>;

    fn remove(&self, node: &Survey) -> Vec<Action>;
}

/// In the order of an install.
const COMPONENTS: [&dyn Component; 5] =
    [&files::Files, &credentials::Credentials, &unit::Unit, &coordinator::PoolMembership, &kubelet::Redirect];

#[derive(Default)]
struct Checks {
    problems: Vec<String>,
    notes: Vec<String>,
    /// Held until the hub takes them.
    ports: Vec<TcpListener>,
}

impl Checks {
    fn reserve(&mut self, node: &Survey, address: SocketAddr) {
        match listener::bind(address) {
            Ok(port) => self.ports.push(port),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && node.hub_listens_on(address) => {}
            Err(error) => self.problems.push(format!("cannot listen on {address}: {error}")),
        }
    }
}

/// Checks, plans and applies. It needs root, and only one runs at a time.
pub async fn run(direction: Direction, setup: Setup) -> Outcome {
    if !rustix::process::geteuid().is_root() {
        return Err(Problems::one("this needs root"));
    }
    let lock = File::create(LOCK).map_err(|error| Problems::one(format!("{LOCK}: {error}")))?;
    lock.try_lock().map_err(|_| Problems::one("another poolhub install or uninstall is running"))?;
    let node = Box::pin(Survey::take(direction, setup)).await?;
    let ports = check(&node)?;
    let plan = plan(&node);
    // After an uninstall the store may be gone.
    let is_surveyed_first = direction == Direction::Uninstall || node.setup.dry_run;
    let mut pods = if is_surveyed_first { RunningPods::survey(&node).await } else { None };
    if node.setup.dry_run {
        for (component, actions) in &plan {
            show(component, actions.iter().filter(|action| action.is_shown()).map(|action| format!("would {action}")));
        }
        pods.iter().for_each(RunningPods::report);
        say("Nothing was changed.");
        return Ok(());
    }
    Box::pin(apply(&node, &plan, ports)).await?;
    if !is_surveyed_first {
        pods = RunningPods::survey(&node).await;
    }
    if let Some(pods) = pods {
        pods.report();
        Box::pin(pods.offer_restart(&node)).await?;
    }
    say(match direction {
        Direction::Install => {
            "poolhub is installed. `poolhub doctor` says whether the node would survive an offline reboot."
        }
        Direction::Uninstall if node.setup.purge => "poolhub is uninstalled.",
        Direction::Uninstall => {
            "poolhub is uninstalled. Its binary, settings and cache are still there; --purge removes them."
        }
    });
    Ok(())
}

fn show(component: &str, lines: impl Iterator<Item = String>) {
    let mut lines = lines.peekable();
    let nothing = lines.peek().is_none().then(|| "nothing to do".into());
    lines.chain(nothing).for_each(|line| say(&format!("{component:13}{line}")));
}

fn check(node: &Survey) -> Result<Vec<TcpListener>, Problems> {
    let (mut checks, mut problems) = (Checks::default(), Vec::new());
    for component in COMPONENTS {
        component.check(node, &mut checks);
        checks.notes.drain(..).for_each(|note| say(&format!("{:13}note: {note}", component.name())));
        problems.extend(checks.problems.drain(..).map(|problem| format!("{}: {problem}", component.name())));
    }
    if !problems.is_empty() {
        problems.push("nothing was changed".into());
        return Err(Problems(problems));
    }
    say(&format!("{:13}all passed", "checks"));
    Ok(checks.ports)
}

fn plan(node: &Survey) -> Vec<(&'static str, Vec<Action>)> {
    if node.direction == Direction::Uninstall {
        let removals = COMPONENTS.iter().rev().map(|component| (component.name(), component.remove(node)));
        let release = Some(("yurthub", yurthub::release(node))).filter(|(_, actions)| !actions.is_empty());
        return removals.chain(release).collect();
    }
    let mut plan = Vec::<(_, Vec<_>)>::new();
    for component in COMPONENTS {
        let actions = component.reconcile(node, &Vec::from_iter(plan.iter().flat_map(|(_, actions)| actions)));
        plan.push((component.name(), actions));
    }
    plan
}

async fn apply(node: &Survey, plan: &[(&str, Vec<Action>)], ports: Vec<TcpListener>) -> Outcome {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // The operator's session crosses the same flaky link. If it drops, the work goes on.
    let _hang_up = signal(SignalKind::hangup())?;
    let mut journal = Journal::new(ports);
    let work = async {
        for (component, actions) in plan {
            if !actions.iter().any(Action::is_shown) {
                show(component, std::iter::empty());
            }
            for action in actions {
                if action.is_shown() {
                    show(component, [action.to_string()].into_iter());
                }
                journal
                    .perform(action, node)
                    .await
                    .map_err(|cause| format!("{component}: cannot {action}: {cause}"))?;
            }
        }
        Ok(())
    };
    let failure: String = tokio::select! {
        outcome = work => match outcome { Ok(()) => return journal.finish(), Err(failure) => failure },
        _ = interrupt.recv() => "interrupted".into(),
        _ = terminate.recv() => "interrupted".into(),
    };
    let left = journal.roll_back(node).await;
    let verdict = if left.is_none() {
        "everything was rolled back"
    } else {
        "the rollback stopped there, since kubelet may still need the rest"
    };
    Err(Problems::one(failure).and(left).and([verdict]))
}
