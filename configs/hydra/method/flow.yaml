_target_: videodit.methods.FlowMatching
shift: ???  # sigma is uniform, then shifted; above 1 favours high noise
