//! Drives a server's health. It keeps one connection as the node, and the server is up while that lives.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Request, StatusCode, Uri};
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{debug, info, warn};

use super::{ATTEMPT_LIMIT, Lane, Server};
use crate::{
    api::response,
    meter::OnBehalfOf,
    upstream::{
        Credential, Error, Reachability, Reply, connection::Connection, health::Health, origin, timing::RoundTrip,
    },
};

const ATTEMPTS_AT_ONCE: usize = 16;
/// Every cluster has it, and every node may read it.
const PROBED_OBJECT: &str = "/api/v1/namespaces/default/services/kubernetes";
/// The least time between the probes that other servers' replies cause.
const RECHECK_PAUSE: Duration = Duration::from_secs(1);
/// A starting API server refuses what it will soon allow, so its readiness is awaited. One that
/// stays unready is used all the same: it may be the last.
const UNREADY_LIMIT: Duration = Duration::from_secs(20);
/// The API server closes a connection that has had no request for 90 s, and a probe costs less than
/// a handshake.
const KEEP_IN_USE: Duration = Duration::from_secs(40);

/// Calls `publish` after every change, saying whether the server has been reached anew.
/// The first result comes within `deadline`.
pub async fn monitor(
    server: Arc<Server>,
    deadline: Duration,
    mut network_changes: watch::Receiver<()>,
    publish: impl Fn(bool),
) {
    let mut health = Health::new(Instant::now(), deadline, server.connections.timing.longest_pause);
    let (mut attempts, mut by_age) = (JoinSet::new(), Vec::<AbortHandle>::new());
    let mut cause = Error::Stalled;
    loop {
        if let Some(heard) = *server.connections.traffic.last_heard.lock() {
            health.handle_progress(heard + server.answer_deadline());
        }
        if health.poll_dial(Instant::now(), fastrand::f32()) {
            by_age.retain(|attempt| !attempt.is_finished());
            if by_age.len() >= ATTEMPTS_AT_ONCE {
                // The oldest may be finding a slow link, and the newest a healed one.
                by_age.remove(ATTEMPTS_AT_ONCE / 2).abort();
            }
            let answers = if health.reachability() == Reachability::Down {
                server.connections.timing.healthy_threshold
            } else {
                1
            };
            by_age.push(
                attempts
                    .spawn(timeout(ATTEMPT_LIMIT + server.answer_deadline(), attempt(Arc::clone(&server), answers))),
            );
        }
        set_reachability(&server, health.reachability(), &cause);
        publish(false);
        let outcome = tokio::select! {
            Some(outcome) = attempts.join_next() => outcome.ok().and_then(Result::ok).unwrap_or(Err(Error::Stalled)),
            () = sleep_until(health.next_wake().unwrap_or_else(Instant::now)) => continue,
            () = server.connections.tls.next_change().cancelled_owned() => {
                health.handle_network_change(Instant::now());
                continue;
            }
            Ok(()) = network_changes.changed() => {
                health.handle_network_change(Instant::now());
                continue;
            }
        };
        let (connection, answer) = match outcome {
            Ok(reached) => reached,
            Err(error) => {
                debug!(server = %server.label, %error, "an attempt to connect failed");
                cause = error;
                health.handle_failed();
                continue;
            }
        };
        attempts = JoinSet::new();
        server.connections.adopt(&Credential::Node, Lane::Main, &connection);
        health.handle_connected();
        let refuses = answer == StatusCode::UNAUTHORIZED;
        *server.refuses_node.lock() = refuses;
        set_reachability(&server, Reachability::Up, &cause);
        publish(true);
        let fell_silent = if connection.multiplexed && !refuses {
            until_closed(&server, connection).await
        } else {
            drop(connection);
            server
                .connections
                .tls
                .next_change()
                .run_until_cancelled(until_probe_differs(&server, refuses))
                .await
                .unwrap_or(false)
        };
        // After silence most of the time to decide is spent.
        let deadline =
            if fell_silent { server.connections.timing.timeout / 2 } else { server.connections.timing.timeout };
        health.handle_lost(Instant::now(), server.connections.round_trip.lock().stretch(deadline));
        cause = Error::Stalled;
    }
}

fn set_reachability(server: &Server, reachability: Reachability, cause: &Error) {
    *server.problem.lock() = (reachability == Reachability::Down).then(|| cause.to_string());
    if std::mem::replace(&mut *server.reachability.lock(), reachability) == reachability {
        return;
    }
    if reachability == Reachability::Up {
        info!(server = %server.label, "{} is reachable", server.name);
    } else {
        warn!(server = %server.label, %cause, "{} is unreachable", server.name);
        *server.connections.last_silence.lock() = None;
        server.disconnect();
    }
}

async fn attempt(server: Arc<Server>, answers: u32) -> Result<(Arc<Connection>, StatusCode), Error> {
    server.connections.tls.reload().await;
    // Not ended by the outage: on a slow link this is the attempt that will end it.
    let dial = || {
        server.connections.dial(
            &server.connections.address,
            &Credential::Node,
            &[b"h2", b"http/1.1"],
            server.connections.tasks.stopping().clone(),
        )
    };
    let mut connection = dial().await.inspect_err(|_| *server.unready_since.lock() = None)?;
    let sent = Instant::now();
    let mut answer = probe(&server, Arc::clone(&connection)).await?;
    // The way to the server may have changed, so earlier samples no longer count.
    *server.connections.round_trip.lock() = RoundTrip::default();
    server.record_round_trip(sent.elapsed());
    if server.needs_recheck.load(Relaxed) || !server.sets_audit_id.load(Relaxed) {
        if !connection.multiplexed || answer == StatusCode::UNAUTHORIZED {
            connection = dial().await?;
        }
        probe_object(&server, Arc::clone(&connection)).await?;
    }
    for _ in 1..answers {
        if !connection.multiplexed || answer == StatusCode::UNAUTHORIZED {
            connection = dial().await?;
        }
        answer = probe(&server, Arc::clone(&connection)).await?;
    }
    Ok((connection, answer))
}

async fn get(server: &Server, connection: Arc<Connection>, path: &'static str) -> Result<Reply, Error> {
    let mut request = Request::new(response::body(""));
    *request.uri_mut() = Uri::from_static(path);
    request.extensions_mut().insert(OnBehalfOf(crate::upstream::USER_AGENT.into()));
    origin::read(server.send_on(connection, &Credential::Node, request).await.map_err(|(error, _)| error)?).await
}

/// A balancer may answer `/readyz` itself, or pass on nothing else.
async fn probe_object(server: &Server, connection: Arc<Connection>) -> Result<(), Error> {
    let reply = get(server, connection, PROBED_OBJECT).await?;
    origin::check_object(&reply)?;
    server.sets_audit_id.store(origin::has_audit_id(&reply.headers), Relaxed);
    server.needs_recheck.store(false, Relaxed);
    Ok(())
}

async fn probe(server: &Server, connection: Arc<Connection>) -> Result<StatusCode, Error> {
    let reply = get(server, connection, "/readyz").await?;
    origin::check_readiness(&reply)?;
    if origin::has_audit_id(&reply.headers) {
        server.sets_audit_id.store(true, Relaxed);
    } else if server.sets_audit_id.load(Relaxed) {
        server.needs_recheck.store(true, Relaxed);
    }
    let status = reply.status;
    let mut unready_since = server.unready_since.lock();
    if !status.is_server_error() {
        *unready_since = None;
    } else if unready_since.get_or_insert_with(Instant::now).elapsed() < UNREADY_LIMIT {
        return Err(Error::Failed(format!("/readyz answers {status}")));
    }
    Ok(status)
}

async fn probe_as_needed(server: &Server, given: Option<&Arc<Connection>>) -> Result<StatusCode, Error> {
    let answer = probe(server, given_or_pooled(server, given).await?).await?;
    if server.needs_recheck.load(Relaxed) {
        probe_object(server, given_or_pooled(server, given).await?).await?;
    }
    Ok(answer)
}

async fn given_or_pooled(server: &Server, given: Option<&Arc<Connection>>) -> Result<Arc<Connection>, Error> {
    match given {
        Some(connection) => Ok(Arc::clone(connection)),
        None => server.connections.get(&Credential::Node, Lane::Main).await,
    }
}

/// Says whether the connection ended by falling silent.
async fn until_closed(server: &Server, connection: Arc<Connection>) -> bool {
    let keep_in_use = async {
        loop {
            let _ = timeout(KEEP_IN_USE, server.suspicion.notified()).await;
            let is_idle = connection.load() == 1 && connection.last_used.lock().elapsed() > KEEP_IN_USE;
            if is_idle || server.needs_recheck.load(Relaxed) {
                let probed = timeout(ATTEMPT_LIMIT, Box::pin(probe_as_needed(server, Some(&connection))));
                if let Ok(Err(Error::Foreign(_))) = probed.await {
                    return connection.retired.cancel();
                }
                sleep(RECHECK_PAUSE).await;
            }
        }
    };
    connection.retired.run_until_cancelled(keep_in_use).await;
    connection.activity.last_read().elapsed() > server.connections.timing.ping_after()
}

/// For where there are no pings: HTTP/1.1, and after a 401, with which the API server closes the
/// connection. Each probe then costs a handshake, so they are rare until the credential changes.
/// Says whether the server fell silent.
async fn until_probe_differs(server: &Server, refuses: bool) -> bool {
    loop {
        let due = Instant::now()
            + if refuses { server.connections.timing.longest_pause } else { server.connections.timing.ping_after() };
        let _ = tokio::time::timeout_at(due, server.suspicion.notified()).await;
        server.connections.tls.reload().await;
        let probe = Box::pin(probe_as_needed(server, None));
        match timeout(server.answer_deadline(), probe).await {
            Ok(Ok(answer)) if (answer == StatusCode::UNAUTHORIZED) == refuses => {}
            outcome => return outcome.is_err(),
        }
    }
}
